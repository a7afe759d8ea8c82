"""Addresses of brokers and proxies, as users write them."""

from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from fedmlx.errors import FedmlxError

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_PROXY_PORTS = {"http": 80, "socks5": 1080, "socks5h": 1080}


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


@dataclass(frozen=True)
class Proxy:
    address: Address
    username: str | None
    password: str | None = field(repr=False)


def _split(url: str, ports: dict[str, int] = _PORTS) -> Address | None:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in ports or not parts.hostname or {",", ";", " "} & set(parts.hostname):
            return None
        parts.hostname.encode("idna")
        port = ports[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        return None
    return Address(parts.scheme, parts.hostname, port, parts.path + (f"?{parts.query}" if parts.query else ""))


def dialled(url: str, key: str = "broker.url") -> Address:
    """What `broker.url`, or an item of it, names."""
    if "@" in url:
        table = key.rpartition(".")[0]
        raise FedmlxError(f"{key} holds a login; give it as {table}.username and {table}.password_file")
    if (address := _split(url)) is None:
        several = '. Write several as ["mqtt://A", "mqtt://B"]' if url.count("://") > 1 else ""
        raise FedmlxError(f"{key} is {url!r}; it must be like mqtt://HOST:1883, with mqtt, mqtts, ws or wss{several}")
    return address


def proxy(url: str, key: str) -> Proxy:
    """What `broker.proxy` or `--proxy` names. No message quotes it, as it may hold a password."""
    address = _split(url, _PROXY_PORTS)
    if address is None or address.path not in ("", "/") or "#" in url or not url.isprintable():
        raise FedmlxError(
            f"{key} must be like http://HOST:PORT or socks5://HOST:PORT, with any login as USER:PASSWORD@ before the "
            "host. In a login, write / ? # % as %2F %3F %23 %25"
        )
    parts = urlsplit(url.strip())
    username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
    return Proxy(address._replace(path=""), username, password)


def listening(listen: str) -> Address:
    """What `broker.listen` names."""
    if (address := _split(f"mqtt://{listen}")) is None or address.path:
        raise FedmlxError(f"broker.listen is {listen!r}; it must be HOST:PORT, like 127.0.0.1:1883")
    return address
