"""The addresses at which a member looks for its federation: its invite's, and those that the coordinator announces."""

import hashlib

import msgspec

from fedmlx.client import log
from fedmlx.client.home import Credentials, Home
from fedmlx.config.addresses import dialled
from fedmlx.errors import FedmlxError
from fedmlx.protocol.invites import BrokerAccess, Invite
from fedmlx.text import printable


class _Record(msgspec.Struct, frozen=True):
    coordinator: bytes
    invite: str  # a digest, by which a new invite is told from the old one given again
    brokers: list[BrokerAccess]
    announced: list[BrokerAccess]  # those of them that go when the coordinator stops announcing them


class KnownBrokers:
    def __init__(self, home: Home, credentials: Credentials) -> None:
        self._home, invite = home, Invite.decode(credentials.invite)
        digest, stored = hashlib.sha256(credentials.invite.encode()).hexdigest(), self._stored()
        if stored and stored.invite == digest and stored.brokers:
            self._record = stored
        else:
            announced = stored.announced if stored and stored.coordinator == invite.coordinator else []
            self._record = _Record(invite.coordinator, digest, _distinct(*invite.broker.nodes(), *announced), announced)

    @property
    def brokers(self) -> list[BrokerAccess]:
        """One for each address, in the order in which to try them."""
        return list(self._record.brokers)

    def learn(self, announced: list[BrokerAccess], working: BrokerAccess) -> None:
        """An address that only the invite gave is kept, as it may be this member's own way to the broker."""
        before = self._record
        followed = [node for access in announced for node in access.nodes() if self._follows(node, working)]
        own = [node for node in before.brokers if node not in before.announced]
        self._record = msgspec.structs.replace(before, brokers=_distinct(working, *followed, *own), announced=followed)
        if self._record != before:
            self._home.write(self._home.brokers, msgspec.json.encode(self._record))

    def _follows(self, node: BrokerAccess, working: BrokerAccess) -> bool:
        try:
            if dialled(node.url).tls or not dialled(working.url).tls or node in self._record.brokers:
                return True
            reason = "it has no TLS, so the login would travel in the clear. Only a new invite leads there"
        except FedmlxError:
            reason = "this release cannot dial it"
        log.warning("ignoring the broker that the coordinator announces at %s: %s", printable(node.url), reason)
        return False

    def _stored(self) -> _Record | None:
        path = self._home.brokers
        try:
            record = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Record)
            for node in (*record.brokers, *record.announced):
                dialled(node.url)
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError, msgspec.DecodeError, FedmlxError) as error:
            log.warning("cannot read %s (%s), so starting again from the invite's address", path, error)
            return None
        return record


def _distinct(*brokers: BrokerAccess) -> list[BrokerAccess]:
    return list(dict.fromkeys(brokers))
