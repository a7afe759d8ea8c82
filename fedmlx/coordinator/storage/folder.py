"""The state folder: where each thing lies in it, and the coordinator's secrets."""

import os
import secrets
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import msgspec

from fedmlx import files
from fedmlx.errors import FedmlxError
from fedmlx.protocol.keys import Identity


class _Secrets(msgspec.Struct):
    format: int
    keys: bytes
    broker_password: str


class StateFolder:
    """A simulation's is not `durable`: it skips the waits for the disk."""

    def __init__(self, path: Path, durable: bool = True) -> None:
        self.path, self.durable = path, durable
        self.database = path / "fedmlx.db"
        self.database_log = path / "fedmlx.db-wal"  # which after a kill holds the last rounds
        self.database_log_index = path / "fedmlx.db-shm"
        self.status = path / "status.json"
        self.settings = path / "settings.json"
        self.calling = path / "calling.txt"
        self.base = path / "base.safetensors"
        self.checkpoints = path / "checkpoints"
        self.spool = path / "spool"
        self._secrets_file = path / "secrets.json"
        self._lock = path / "coordinator.lock"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "StateFolder":
        folder = cls(Path(path))
        try:
            found = folder.database.is_file()
        except OSError as error:
            raise FedmlxError(f"cannot read {path}: {error.strerror}; run this as the user who owns it") from None
        if not found:
            raise FedmlxError(
                f"there is no run in {path}; start one with `fedmlx coordinator`, or name its folder with --state, "
                "such as the one that `fedmlx simulate` printed"
            )
        return folder

    def create(self) -> "StateFolder":
        """Make what is missing. `fedmlx invite` and the daemon may both be at it."""
        for folder in (self.path, self.checkpoints, self.spool):
            files.private_folder(folder)
        with self.setup_lock():
            if not self.has_secrets and not self.database.exists():
                fresh = _Secrets(1, Identity().secret, secrets.token_urlsafe(18))
                self.write(self._secrets_file, msgspec.json.encode(fresh))
            if not self.database.exists():
                self.write(self.database, b"")  # SQLite gives its other files the same mode, 0600
        return self

    def write(self, path: Path, content: bytes) -> None:
        files.write(path, content, durable=self.durable)

    def sync(self, path: Path) -> None:
        if self.durable:
            with files.writing(path):
                files.sync(path)

    def setup_lock(self) -> AbstractContextManager[None]:
        return files.exclusive(self.path / "setup.lock", f"another command is stuck setting up {self.path}", 30)

    def locked(self) -> AbstractContextManager[None]:
        complaint = (
            f"a coordinator is running on {self.path.absolute()}; stop it first, as one at a time holds a state folder"
        )
        return files.exclusive(self._lock, complaint)

    @property
    def in_use(self) -> bool:
        return files.is_locked(self._lock)

    @property
    def read_only(self) -> bool:
        """SQLite must be able to write the database, and to make files beside it."""
        return self.database.exists() and not all(os.access(path, os.W_OK) for path in (self.path, self.database))

    @cached_property
    def _secrets(self) -> _Secrets:
        try:
            return msgspec.json.decode(self._secrets_file.read_bytes(), type=_Secrets)
        except (OSError, msgspec.DecodeError) as error:
            raise FedmlxError(
                f"cannot read the coordinator's keys in {self._secrets_file} ({error}); restore that file from a backup"
            ) from None

    @cached_property
    def identity(self) -> Identity:
        return Identity(self._secrets.keys)

    @property
    def has_secrets(self) -> bool:
        return self._secrets_file.exists()

    @property
    def broker_password(self) -> str:
        return self._secrets.broker_password

    def weights(self, checkpoint: int) -> Path:
        return self.checkpoints / f"{checkpoint:06}-weights.safetensors"

    def training(self, checkpoint: int) -> Path:
        return self.checkpoints / f"{checkpoint:06}-training.safetensors"

    def update(self, token: str) -> Path:
        return self.spool / f"{token}.safetensors"
