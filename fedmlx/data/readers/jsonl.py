"""JSON Lines: one object a line, holding either a table's columns or a piece of text."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmlx.data.readers.name_matching import locate
from fedmlx.data.readers.table import Table, declared, undeclared
from fedmlx.data.readers.text_files import content, windows
from fedmlx.data.schema_fields import SchemaFields
from fedmlx.errors import FedmlxError

# Numbers stay text, so that they are checked like a CSV's. Objects stay pairs, so that a repeated key shows.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple)


def read(path: Path, schema: SchemaFields) -> tuple[np.ndarray, ...]:
    if schema.features:
        return _table(path, declared(schema)).arrays(schema)
    if schema.sequence:
        return windows(b"\n".join(_documents(path)), schema.sequence)
    found = [name for name, _ in next(_objects(path), (0, ()))[1]]
    raise FedmlxError(f'{undeclared(path, found)}. To read a "text" field instead, declare Schema(sequence=128)')


def column(path: Path, schema: SchemaFields, name: str) -> list[str]:
    texts = [text.strip() for text in _table(path, [name]).texts(name)]
    if schema.features or not schema.sequence:
        return texts
    # A row of tokens may span several objects. It belongs to the one in which it starts.
    documents = _documents(path)
    ends = np.cumsum([len(document) + 1 for document in documents])
    starts = np.arange(0, len(b"\n".join(documents)) - schema.sequence, schema.sequence)
    return [texts[index] for index in np.searchsorted(ends, starts, side="right")]


def _documents(path: Path) -> list[bytes]:
    table, documents = _table(path, ["text"]), []
    for row, text in enumerate(table.texts("text")):
        if table.columns["text"][row] is None:
            raise FedmlxError(f"{table.where(row, 'text')}: the value is missing; fill it in or delete the row")
        try:
            documents.append(text.replace("\r\n", "\n").replace("\r", "\n").encode())
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise FedmlxError(f"{table.where(row, 'text')}: {half} is half of a character; delete it") from None
    return documents


def _table(path: Path, wanted: Sequence[str]) -> Table:
    lines, rows = [], []
    layouts: dict[tuple[str, ...], list[int]] = {}
    for line, pairs in _objects(path):
        if (keys := tuple(key for key, _ in pairs)) not in layouts:
            layouts[keys] = locate(wanted, keys, f"{path}, line {line}")
        lines.append(line)
        rows.append(tuple(pairs[place][1] for place in layouts[keys]))
    return Table(path, lines, {name: [row[index] for row in rows] for index, name in enumerate(wanted)})


def _objects(path: Path) -> Iterator[tuple[int, tuple[tuple[str, Any], ...]]]:
    for line, text in enumerate(content(path).split("\n"), 1):  # splitlines() would also cut strings at U+2028
        if not text.strip():
            continue
        try:
            value = _DECODER.decode(text)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg}: character {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            raise FedmlxError(f"{path}, line {line} is not JSON ({cause}); write one whole object a line") from None
        if not isinstance(value, tuple):
            raise FedmlxError(f'{path}, line {line} is not an object; write one a line, such as {{"age": 41}}')
        yield line, value
