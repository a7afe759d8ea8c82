"""Broker addresses as users write them."""

from typing import NamedTuple
from urllib.parse import urlsplit

from fedmlx.errors import FedmlxError

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str

    @property
    def tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def _split(url: str) -> Address | None:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in _PORTS or not parts.hostname:
            return None
        parts.hostname.encode("idna")
        port = _PORTS[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        return None
    return Address(parts.scheme, parts.hostname, port, parts.path + (f"?{parts.query}" if parts.query else ""))


def dialled(url: str) -> Address:
    """What `broker.url` names."""
    if "@" in url:
        raise FedmlxError("broker.url holds a login; give it as broker.username and broker.password_file")
    if (address := _split(url)) is None:
        raise FedmlxError(f"broker.url is {url!r}; it must be like mqtt://HOST:1883, with mqtt, mqtts, ws or wss")
    return address


def listening(listen: str) -> Address:
    """What `broker.listen` names."""
    if (address := _split(f"mqtt://{listen}")) is None or address.path:
        raise FedmlxError(f"broker.listen is {listen!r}; it must be HOST:PORT, like 127.0.0.1:1883")
    return address
