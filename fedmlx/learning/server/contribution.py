"""The one value that carries a client's work from the coordinator's check to the server's step."""

from dataclasses import dataclass
from pathlib import Path

from fedmlx.files import Buffer


@dataclass(frozen=True, kw_only=True)
class Contribution:
    """A client's update, with what its assignment said."""

    client: str
    token: str
    round: int  # that it was assigned in
    version: int  # that it started from
    compression: str
    examples: int | float | None  # None if it is withheld
    metrics: dict[str, float]
    validation: dict[str, float]
    tensors: Path | Buffer  # in safetensors form; empty if it has none
    size: int  # of those, in bytes
    signed: bytes  # the message, for the audit
    offered: float  # when that came
    seconds: float  # that the client says that the work took
    steps: int | None = None  # None if they are withheld, or unknown
