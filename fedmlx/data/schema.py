"""What a task declares about its clients' files."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedmlx.data.schema_fields import SchemaFields

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, kw_only=True)
class Schema(SchemaFields):
    """How every client turns its files into arrays. It is declared because no one client sees every class.

    Attributes:
        features: The columns of a table that make up `x`, in order.
        label: The column that holds `y`.
        classes: The labels, or image folders, that become 0, 1, 2 and so on. Without them `y` is a number.
        image: The height, width and channels (1 or 3) to which images are brought.
        sequence: The length of the rows of bytes into which text is cut, for next-token prediction.
    """

    def read(self, path: str | Path) -> "tuple[np.ndarray, ...]":
        """The arrays that the default loader makes of a file or folder, for a script or a task's own `load`."""
        from fedmlx.data import readers  # here, so that `fedmlx --help` does not wait for NumPy

        return readers.read(Path(path), self)
