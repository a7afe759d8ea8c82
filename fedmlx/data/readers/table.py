"""Named columns of text, from whichever format, as the arrays that the Schema declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedmlx.data.readers import number_formats
from fedmlx.data.readers.name_matching import class_indices, quoted
from fedmlx.data.schema_fields import SchemaFields
from fedmlx.errors import FedmlxError


def declared(schema: SchemaFields) -> list[str]:
    """The columns that the task reads."""
    return [*schema.features, *([] if schema.label is None else [schema.label])]


def undeclared(path: Path, found: Sequence[str]) -> FedmlxError:
    """What to tell someone whose Schema does not describe a table."""
    return FedmlxError(
        f"{path} is a table, so the task must declare its columns: Task(..., schema=Schema(features=[...], label=..., "
        f"classes=[...])), without classes if the label is a quantity. Columns found: {quoted(filter(None, found))}"
    )


@dataclass(frozen=True)
class Table:
    """Some columns of a file, with the line on which each row starts. A cell is text, or in JSON perhaps a list."""

    path: Path
    lines: Sequence[int]
    columns: Mapping[str, Sequence[Any]]
    point_is_usual: bool = True

    def where(self, row: int, name: str) -> str:
        return f"{self.path}, line {self.lines[row]}, column {name!r}"

    def texts(self, name: str) -> list[str]:
        return self._single(name, self.columns[name])

    def arrays(self, schema: SchemaFields) -> tuple[np.ndarray, ...]:
        numeric = [(name, cells) for name in schema.features for cells in self._spread(name)]
        width, rows, label = len(numeric), len(self.lines), schema.label
        if label is not None and not schema.classes:
            numeric.append((label, self.texts(label)))

        def where(cell: int) -> str:
            name = numeric[cell // rows][0]
            hint = " (a quantity, as Schema has no classes)" if cell // rows == width else ""
            return self.where(cell % rows, name) + hint

        cells = list(chain.from_iterable(cells for _, cells in numeric))
        values = number_formats.parse(cells, where, point_is_usual=self.point_is_usual).reshape(len(numeric), rows)
        x = np.ascontiguousarray(values[:width].T)
        if label is None:
            return (x,)
        if not schema.classes:
            return x, values[width].copy()
        return x, class_indices(self.texts(label), schema.classes, lambda row: self.where(row, label))

    def _spread(self, name: str) -> list[list[str]]:
        """A feature as one column, or as several if its values are lists."""
        cells = self.columns[name]
        if not cells or not isinstance(cells[0], list) or not cells[0]:
            return [self.texts(name)]
        for row, cell in enumerate(cells):
            if not isinstance(cell, list) or len(cell) != len(cells[0]):
                raise FedmlxError(
                    f"{self.where(row, name)}: give a list of {len(cells[0])} numbers, as on line {self.lines[0]}"
                )
        return [self._single(name, items) for items in zip(*cells, strict=True)]

    def _single(self, name: str, cells: Sequence[Any]) -> list[str]:
        if set(map(type, cells)) <= {str}:
            return list(cells)
        for row, cell in enumerate(cells):
            if isinstance(cell, list | tuple):
                raise FedmlxError(f"{self.where(row, name)}: a list or object stands where one value belongs")
        return ["" if cell is None else str(cell).lower() if isinstance(cell, bool) else cell for cell in cells]
