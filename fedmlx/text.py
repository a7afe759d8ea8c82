"""Names and figures that come from other machines, as text that is safe to show."""

import re
import unicodedata
from collections.abc import Mapping

from fedmlx.errors import FedmlxError

_NAME = re.compile(r"\w([\w .@-]{0,62}[\w-])?")


def client_name(name: str) -> str:
    """`name` in its one normal form, which is safe as a file name and in a terminal."""
    name = unicodedata.normalize("NFC", name)
    if not _NAME.fullmatch(name):
        raise FedmlxError(
            f"{name[:80]!r} cannot name a client; use up to 64 letters, digits, spaces and . _ - @, "
            "starting and ending with a letter or digit"
        )
    return name


def printable(text: str, limit: int = 500) -> str:
    """One line of at most `limit` characters that cannot steer a terminal or forge a log entry."""
    line = "".join(character if character.isprintable() else " " for character in text[: limit + 1])
    return line if len(line) <= limit else line[: limit - 1] + "…"


def spreadsheet_text(text: str) -> str:
    """`text` with an apostrophe wherever a spreadsheet could begin to read a formula or a number.

    That is at the start, unless a letter stands there, and after a semicolon, which in many locales begins a cell.
    """
    return re.sub(r"(^|;)(?![^\W\d]|$)", r"\1'", printable(text, len(text)))


def in_units(seconds: float) -> tuple[float, str]:
    """A time in the largest unit of which it has at least two."""
    unit, size = next(
        (u, s) for u, s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if seconds >= 2 * s or s == 1
    )
    return seconds / size, unit


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if float(value).is_integer() and abs(value) < 1e15 else f"{value:.4g}"


def figures(metrics: Mapping[str, float | None]) -> str:
    return printable("  ".join(f"{name} {figure(value)}" for name, value in metrics.items()))
