"""CSV and TSV, as spreadsheets save them."""

import csv
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from fedmlx.data.readers.name_matching import locate, normalized
from fedmlx.data.readers.table import Table, declared, undeclared
from fedmlx.data.readers.text_files import content
from fedmlx.data.schema_fields import SchemaFields
from fedmlx.errors import FedmlxError

_HEADER_WITHIN = 50
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?")
_LIMIT_LIFTED = threading.Lock()


def read(path: Path, schema: SchemaFields) -> tuple[np.ndarray, ...]:
    return _table(path, schema).arrays(schema)


def column(path: Path, schema: SchemaFields, name: str) -> list[str]:
    return [text.strip() for text in _table(path, schema, name).texts(name)]


@contextmanager
def _cells_of_any_size() -> Iterator[None]:
    """The csv module refuses a cell above 128 KB, by a limit that the whole process shares."""
    with _LIMIT_LIFTED:
        limit = csv.field_size_limit(sys.maxsize)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


@_cells_of_any_size()
def _table(path: Path, schema: SchemaFields, *more: str) -> Table:
    text = content(path)
    wanted = declared(schema)
    delimiter, header_line, header = _header(path, text, wanted)
    if not schema.features:
        raise undeclared(path, header)
    where = f"{path}, line {header_line}"
    places = dict(zip(wanted, locate(wanted, header, where), strict=True))
    places |= {name: locate([name], header, where)[0] for name in more if name not in places}

    width = max(place for place, name in enumerate(header, 1) if name)
    # A stray delimiter pushes cells to the right. If the last column may be empty, only the row's length shows it.
    last_is_checked = width - 1 in places.values()
    lines: list[int] = []
    rows: list[tuple[str, ...]] = []
    for line, row in _records(path, text, delimiter, after=header_line):
        uneven = bool(rows) and len(row) != len(rows[0]) and not last_is_checked
        if uneven or (len(row) != width and (len(row) < width or "".join(row[width:]).strip())):
            beside = f", line {lines[0]} has {len(rows[0])}" if rows and len(rows[0]) != width else ""
            place = f"column {header[len(row)]!r}" if len(row) < width else f"after column {header[width - 1]!r}"
            raise FedmlxError(
                f"{path}, line {line}, {place}: the row has {len(row)} cell(s){beside} and the header has {width}; "
                f"give each column one cell, and put quotes around any that holds {delimiter!r}"
            )
        lines.append(line)
        rows.append(tuple(row))  # the garbage collector stops visiting tuples of strings
    if rows and 0 not in places.values() and _is_total(rows):
        raise FedmlxError(
            f"{path}, line {lines[-1]}, column {header[0]!r}: {rows[-1][0]!r} looks like a summary of the rows above; "
            "delete the row, or reword the cell if it is an example"
        )
    columns = {name: [row[place] for row in rows] for name, place in places.items()}
    return Table(path, lines, columns, point_is_usual=delimiter == ",")


def _is_total(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the last row is a spreadsheet's summary, whose numbers would otherwise pass for an example."""
    word = rows[-1][0]
    return bool(_TOTAL.fullmatch(normalized(word))) and sum(row[0] == word for row in rows) == 1


def _header(path: Path, text: str, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the early row that names the most wanted columns, and then is the widest."""
    stated = re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE)
    names = set(map(normalized, wanted))
    candidates = []
    for delimiter in stated[1] if stated and stated[1] not in '" ' else ",;\t|":
        with suppress(FedmlxError):  # quotes seem misplaced under the wrong delimiter
            for line, row in islice(_records(path, text, delimiter, 1 if stated else 0, strict=False), _HEADER_WITHIN):
                cells = [cell.strip() for cell in row]
                words = sum(any(map(str.isalpha, cell)) for cell in cells)
                candidates.append(
                    ((len(names.intersection(map(normalized, cells))), words, -line), (delimiter, line, cells))
                )
    if not candidates:
        raise FedmlxError(f"{path} has no header; its first row must name the columns")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _records(path: Path, text: str, delimiter: str, after: int, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows below line `after` that are not blank, each with the line on which it starts."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # lazy, as the search for the header reads few
    reader = csv.reader(islice(lines, after, None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = after + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise FedmlxError(
            f"{path}, line {line}: cannot split the row into cells ({error}); look for a quote that is not closed, "
            'and write a quote inside a quoted cell as ""'
        ) from None
