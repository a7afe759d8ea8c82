"""`fedmlx dashboard`."""

from fedmlx.cli.options import Folder


def dashboard(folder: Folder) -> None:
    """Show a run in the browser."""
    raise NotImplementedError
