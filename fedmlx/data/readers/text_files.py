"""Text files, and their bytes as rows of tokens for next-token prediction."""

from pathlib import Path

import numpy as np

from fedmlx.data.schema_fields import SchemaFields
from fedmlx.errors import FedmlxError


def read(path: Path, schema: SchemaFields) -> tuple[np.ndarray, ...]:
    if schema.sequence is None:
        raise FedmlxError(
            f"{path} is text, so the task must declare the length of a row: Task(..., schema=Schema(sequence=128)). "
            "If it is a table, rename it to end in .csv or .tsv"
        )
    return windows(content(path).encode(), schema.sequence)


def content(path: Path) -> str:
    """The file's text, with every kind of line ending as a line feed."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FedmlxError(f'{path}, line {line} is not UTF-8; save the file as UTF-8 ("CSV UTF-8" in Excel)') from None
    if "\0" in text:  # valid UTF-8, but never text
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FedmlxError(f"{path}, line {line} holds a NUL byte, which text does not; save the file as UTF-8")
    return text


def windows(text: bytes, length: int) -> tuple[np.ndarray, ...]:
    """Rows of `length` tokens, and the token that follows each. What does not fill a row is left out."""
    tokens = np.frombuffer(text, np.uint8)
    end = max(len(tokens) - 1, 0) // length * length
    return tuple(tokens[shift : end + shift].astype(np.int32).reshape(-1, length) for shift in (0, 1))
