"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Callable, Sequence
from itertools import filterfalse

import numpy as np

from fedmlx.data.readers.name_matching import quoted
from fedmlx.errors import FedmlxError

_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_OTHER = {".": ",", ",": "."}
# Stricter than float(), which also takes nan, inf and 1_0.
_FITS = {
    mark: re.compile(
        rf"[-+\u2212]?(?:\d++(?:[{mark}]\d*+)?|[{mark}]\d++|[1-9]\d{{0,2}}(?:[{group}{_SPACERS}]\d{{3}})+(?:[{mark}]\d*)?)"
        r"(?:[eE][-+\u2212]?\d+)?"
    ).fullmatch
    for mark, group in _OTHER.items()
}
_TRUTHS = {
    spell(word): digit for word, digit in (("false", "0"), ("true", "1")) for spell in (str, str.title, str.upper)
}


def parse(cells: Sequence[str], where: Callable[[int], str], *, point_is_usual: bool) -> np.ndarray:
    """All of one file's numbers as float32. They share a decimal mark, so that 0,5 settles what 1,234 means.

    Args:
        cells: The numbers' text.
        where: Names the place of a cell, for messages.
        point_is_usual: Whether the format itself says that 1.234 is a decimal, as commas between cells do.
    """
    cells = [_TRUTHS.get(cell, cell) for cell in map(str.strip, cells)]

    def refusal(cell: str, problem: str) -> FedmlxError:
        return FedmlxError(f"{where(cells.index(cell))}: {quoted([cell]) if cell else 'the value'} {problem}")

    misfits = {mark: next(filterfalse(fits, cells), None) for mark, fits in _FITS.items()}
    point, comma = misfits.values()
    if point is not None and comma is not None:
        junk = next(filterfalse(_FITS[","], filterfalse(_FITS["."], cells)), None)
        if junk is None:
            other = f"{quoted([comma])} ({where(cells.index(comma))})"
            raise refusal(point, f"has a decimal comma, but {other} has a decimal point; use one of them throughout")
        problem = "is not a finite number; write a plain one, with no unit," if junk else "is missing; fill it in"
        raise refusal(junk, f"{problem} or delete the row")

    mark = "." if point is None else ","
    text = "\n".join(cells)
    # A lone 1,234 is taken for thousands only beside a number that proves the habit, such as 1,234.5 or 1,234,567.
    doubtful = [cell for cell in cells if _OTHER[mark] in cell] if _OTHER[mark] in text else []
    if not all(map(_FITS[_OTHER[mark]], doubtful)):
        doubtful = []
    if point is None and comma is None and not point_is_usual:
        doubtful += [cell for cell in cells if "." in cell]
    if doubtful:
        cell = doubtful[0]
        whole = re.sub("[.,]", "", cell)
        raise refusal(cell, f"may have a thousands separator or decimals; write {whole} for one, {cell}0 for the other")

    for separator in _OTHER[mark] + _SPACERS:
        text = text.replace(separator, "")
    with np.errstate(over="ignore"):
        values = np.fromiter(map(float, text.replace(",", ".").replace("\N{MINUS SIGN}", "-").split()), np.float32)
    if not (finite := np.isfinite(values)).all():
        raise refusal(cells[finite.argmin()], "is too large for float32; rescale the column or delete the row")
    return values
