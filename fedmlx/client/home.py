"""A client's home: its keys and invite, and where its other files lie."""

import socket
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import platformdirs

from fedmlx import files
from fedmlx.errors import FedmlxError, listing
from fedmlx.protocol.invites import Invite
from fedmlx.protocol.keys import Identity, PublicKeys
from fedmlx.text import client_name

FORMAT = 1
_CREDENTIALS = "client.json"
_JOIN_ANEW = "join with an invite from `fedmlx invite DIR --replace NAME`"


class Credentials(msgspec.Struct, frozen=True):
    format: int
    name: str
    keys: bytes
    invite: str
    joined: bool


@dataclass(frozen=True)
class Home:
    """A simulated client's is not `durable`: it skips the waits for the disk."""

    path: Path
    durable: bool = True

    @classmethod
    def default(cls, invite: Invite | None, name: str | None) -> "Home":
        """In the user's data folder, by federation and name. With no invite, the one that this name has joined."""
        root, name = platformdirs.user_data_path("fedmlx"), client_name(name or host_name())
        if invite is not None:
            return cls(root / PublicKeys(invite.coordinator).id.hex() / name)
        found = sorted(file.parent for file in root.glob(f"*/*/{_CREDENTIALS}") if file.parent.name == name)
        if len(found) > 1:
            homes = listing(
                str(home) for home in sorted(found, key=lambda home: -(home / _CREDENTIALS).stat().st_mtime)
            )
            raise FedmlxError(
                f"{name} has joined several federations; give its --invite, or a --home (newest first): {homes}"
            )
        if not found:
            raise FedmlxError(f"{name} has joined no federation; give the --invite that `fedmlx invite DIR` prints")
        return cls(found[0])

    def locked(self, patience: float = 1.0) -> AbstractContextManager[None]:
        files.private_folder(self.outbox.parent)
        files.private_folder(self.outbox)
        complaint = f"an agent is running in {self.path}; to run a second on this machine, give it another --name"
        return files.exclusive(self.path / "agent.lock", complaint, patience)

    def credentials(self, invite: Invite | None, name: str | None) -> Credentials:
        """Who this client is, saved."""
        if (credentials := self.draft(invite, name)) != self._stored():
            self.save(credentials)
        return credentials

    def draft(self, invite: Invite | None, name: str | None) -> Credentials:
        """Who this client would be. A new invite to the same federation brings a new broker address or login."""
        stored = self._stored()
        if stored is None and invite is None:
            raise FedmlxError(
                f"no client has joined from {self.path}; give the --invite that `fedmlx invite DIR` prints"
            )
        name = client_name(name or (stored.name if stored else host_name()))
        if stored and stored.joined:
            if invite and invite.coordinator != Invite.decode(stored.invite).coordinator:
                raise FedmlxError(f"{self.path} belongs to another federation than the invite's; give another --home")
            if name != stored.name:
                raise FedmlxError(f"{self.path} is the home of {stored.name}, not of {name}; give another --home")
        same = stored is not None and stored.name == name
        return Credentials(
            FORMAT,
            name,
            stored.keys if stored and same else Identity().secret,
            invite.encode() if invite else stored.invite if stored else "",
            stored is not None and stored.joined,
        )

    def _stored(self) -> Credentials | None:
        path = self.path / _CREDENTIALS
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if fields.get("format") != FORMAT:
                raise FedmlxError(f"{path} was written by a newer fedmlx; upgrade to open it")
            return msgspec.convert(fields, Credentials)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise FedmlxError(f"cannot read {path} ({error}); restore it, or delete it and {_JOIN_ANEW}") from None

    def save(self, credentials: Credentials) -> None:
        self.write(self.path / _CREDENTIALS, msgspec.json.encode(credentials))

    def write(self, path: Path, content: bytes) -> None:
        files.write(path, content, durable=self.durable)

    @property
    def outbox(self) -> Path:
        return self.path / "outbox"

    @property
    def state(self) -> Path:
        return self.path / "state.safetensors"

    @property
    def noised(self) -> Path:
        return self.path / "released.txt"

    @property
    def accepted(self) -> Path:
        return self.path / "accepted.txt"

    @property
    def running(self) -> Path:
        return self.path / "running.json"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def difference(self) -> Path:
        return self.path / "difference.safetensors"

    @property
    def base(self) -> Path:
        return self.path / "base.safetensors"

    @property
    def brokers(self) -> Path:
        return self.path / "brokers.json"

    @property
    def profile(self) -> Path:
        return self.path / "profile.msgpack"


def host_name() -> str:
    return socket.gethostname().partition(".")[0]
