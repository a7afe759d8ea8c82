"""The fields of a `Schema`. Readers take this base class, so that `Schema` imports them and not the reverse."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from fedmlx.values import plain


@dataclass(frozen=True, kw_only=True)
class SchemaFields:
    features: Sequence[str] = ()
    label: str | None = None
    classes: Sequence[str | int | bool] = ()
    image: tuple[int, int, int] | None = None
    sequence: int | None = None

    def __post_init__(self) -> None:
        for entry in fields(self):  # as from np.unique, or a data frame's columns
            object.__setattr__(self, entry.name, plain(getattr(self, entry.name), f"Schema's {entry.name}"))
