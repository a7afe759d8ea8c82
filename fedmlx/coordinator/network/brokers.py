"""How the coordinator and its clients reach the broker, from `[broker]` and the files that it names."""

import re
import ssl
from pathlib import Path

from msgspec.structs import replace

from fedmlx.config import addresses
from fedmlx.config.tables import Access, Broker
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.errors import FedmlxError
from fedmlx.protocol.invites import BrokerAccess


def broker_access(settings: Broker, folder: StateFolder) -> BrokerAccess:
    """How the coordinator and its clients reach the broker. The embedded one always has a login."""
    access = _access(settings, "broker", settings.urls or [str(addresses.listening(settings.listen or ""))])
    if settings.listen is not None:
        username, password = access.username or "fedmlx", access.password or folder.broker_password
        access = replace(access, username=username, password=password)
    return replace(access, max_rate=settings.max_rate)


def next_access(settings: Broker) -> list[BrokerAccess]:
    """The broker that the federation is to move to, if there is one."""
    return [_access(settings.next, "broker.next", settings.next.urls)] if settings.next else []


def _access(settings: Access, table: str, urls: list[str]) -> BrokerAccess:
    dialled = dict.fromkeys(map(addresses.dialled, urls))
    for host in {address.host for address in dialled} & {"0.0.0.0", "::"}:
        raise FedmlxError(
            f"clients cannot dial {host}; set {table}.url to this machine's address, as `fedmlx init --lan` does"
        )
    first, *others = map(str, dialled)
    password = _content(f"{table}.password_file", settings.password_file)
    ca = _certificates(f"{table}.ca_file", settings.ca_file) if settings.ca_file else None
    return BrokerAccess(first, settings.username, password, ca, settings.alpn, tuple(others))


def _certificates(key: str, path: str) -> str:
    """Those alone, since a PEM file may hold a private key too, which must not travel."""
    block = "-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"
    certificates = "\n".join(re.findall(block, _content(key, path) or ""))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError, TypeError):
        raise FedmlxError(f"{key} holds no certificate in PEM form, or a damaged one") from None
    return certificates


def _content(key: str, path: str | None) -> str | None:
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip() if path else None
    except (OSError, UnicodeDecodeError) as error:
        raise FedmlxError(f"cannot read {key}, {path}: {getattr(error, 'strerror', 'it is not text')}") from None
