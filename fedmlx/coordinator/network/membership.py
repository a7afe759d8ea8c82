"""Who may take part: invites, joining and revocation."""

import hmac
import os
import re
import sqlite3
import ssl
import time
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from fedmlx.config import addresses
from fedmlx.config.tables import Access, Broker
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import Store, Transaction
from fedmlx.errors import FedmlxError, listing
from fedmlx.protocol.invites import BrokerAccess, Invite, invite_id, join_proof
from fedmlx.protocol.keys import PublicKeys
from fedmlx.protocol.messages import Hello
from fedmlx.text import client_name, printable

_NEW_INVITE = "ask for a new one from `fedmlx invite`"
_NAME_BACK = "if its home is lost, ask for an invite from `fedmlx invite DIR --replace NAME`"
_RESTORED = (
    "it has joined before, but the coordinator has no record of that, so its state folder was restored from an older "
    "copy. Run the same command with a new invite from `fedmlx invite`; the home keeps its name, keys and state"
)
REPLACED = "the operator has given this client's name to a new home, with `fedmlx invite --replace`"
# Facts in `run`: the name that each such invite gives back, and the keys that each name had before, in hex.
_REPLACING, _FORMER_KEYS = "replacing", "former_keys"
_INVITES = "SELECT *, (SELECT count(*) FROM clients WHERE invite = id) AS used FROM invites"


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


async def invite(store: Store, access: BrokerAccess, uses: int, seconds: float, replacing: str | None = None) -> Invite:
    """One for `replacing` a member lets a new home take that member's name, and is good for nothing else."""
    if not (1 <= uses <= 10**9 and seconds > 0):
        raise FedmlxError("an invite needs from 1 to 1,000,000,000 uses, and a time to expire in that is above 0")
    uses, seconds = int(uses), float(seconds)  # SQLite would store a NumPy scalar as bytes
    secret, now = os.urandom(24), time.time()
    async with store.writing() as db:
        if replacing is not None:
            if uses != 1:
                raise FedmlxError("an invite that gives a name back serves one client; leave out --uses")
            if (member := await _member(db, replacing))["revoked"]:
                raise FedmlxError(f"{member['name']} was revoked, which is for good; invite it under another name")
            await db.put(_REPLACING, (await db.get(_REPLACING) or {}) | {invite_id(secret): member["name"]})
        await db.run(
            "INSERT INTO invites VALUES (?, ?, ?, ?, ?, NULL)", invite_id(secret), secret, uses, now, now + seconds
        )
    return Invite(access, store.folder.identity.public.raw, secret)


async def open_invites(store: Store) -> list[dict[str, Any]]:
    """Those that would still let a client in, without their secrets."""
    rows = await store.read(
        f"{_INVITES} WHERE closed IS NULL AND expires >= ? AND used < uses ORDER BY created", time.time()
    )
    return [{"id": row["id"], "uses_left": row["uses"] - row["used"], "expires": row["expires"]} for row in rows]


async def withdraw(store: Store, given: str) -> tuple[str, list[str]]:
    """Close an invite, given whole or by its id. Returns the id, and the members that came by it and stay."""
    if given.strip().startswith("fedmlx"):
        given = invite_id(Invite.decode(given).secret)
    if not re.fullmatch("[0-9a-f]{16}", chosen := given.strip().lower()):  # not quoted: it may be most of a secret
        raise FedmlxError("that is neither an invite nor an invite's id; `fedmlx clients DIR` lists the ids")
    async with store.writing() as db:
        closing = "UPDATE invites SET closed = coalesce(closed, ?) WHERE id = ? RETURNING id"
        if not await db.one(closing, time.time(), chosen):
            raise FedmlxError(f"this federation has no invite {chosen}; `fedmlx clients DIR` lists the open ones")
        members = await db.run("SELECT name FROM clients WHERE invite = ? AND revoked IS NULL ORDER BY name", chosen)
    return chosen, [row["name"] for row in members]


async def join(store: Store, hello: Hello) -> str | None:
    """Make the sender a member, or say why not. No reason quotes the sender, who could then fill the log."""
    async with store.writing() as db:
        found = await db.one(f"{_INVITES} WHERE id = ?", hello.invite)
        holder = await db.one("SELECT * FROM clients WHERE name = ?", hello.name)
        federation, keys = store.folder.identity.public.id, PublicKeys(hello.keys)
        meant_for = (await db.get(_REPLACING) or {}).get(hello.invite)
        if not found or not hmac.compare_digest(hello.proof, join_proof(found["secret"], federation, keys, hello.name)):
            fault: str | None = (
                "the invite is not one of this federation's, or its state folder was restored from a copy that is "
                f"older than the invite; {_NEW_INVITE}"
            )
        elif (fault := await _spent(db, found, meant_for)) and holder and holder["invite"] == hello.invite:
            fault += f". A client of this name came by it; {_NAME_BACK}"
        if meant_for is not None and not fault:
            if holder is None or hello.name != meant_for:
                return f"the invite only gives back the name {meant_for}; give that as --name"
            return await _replace(db, holder, hello)
        if hello.keys in (await former_keys(db)).get(hello.name, ()):
            return REPLACED
        if fault:
            return f"{_RESTORED}{f'. The name is taken; {_NAME_BACK}' if holder else ''}" if hello.joined else fault
        if not valid_name(hello.name):
            return "the name is not a valid one; choose another with --name"
        if holder:
            return (
                "the name is taken; choose another with --name, or give the --home that this client joined with; or "
                + _NAME_BACK
            )
        await db.run(
            "INSERT INTO clients (name, keys, invite, hardware, joined) VALUES (?, ?, ?, ?, ?)",
            *(hello.name, hello.keys, hello.invite, printable(hello.hardware, 120), time.time()),
        )
    return None


async def _spent(db: Transaction, found: sqlite3.Row, meant_for: str | None) -> str | None:
    """Why an invite lets nobody in any longer, if it does not."""
    if found["closed"]:
        revoked = await db.one("SELECT 1 FROM clients WHERE invite = ? AND revoked", found["id"])
        what = "closed, and a client that came by it was revoked" if revoked else "withdrawn"
        return f"the invite was {'used or withdrawn' if meant_for else what}; {_NEW_INVITE}"
    if found["used"] >= found["uses"]:
        return f"the invite is used up; {_NEW_INVITE}"
    return f"the invite has expired; {_NEW_INVITE}" if time.time() > found["expires"] else None


async def _replace(db: Transaction, member: sqlite3.Row, hello: Hello) -> str | None:
    """Only the keys change, so all that is on record under the name stays, the privacy that it has spent included."""
    if member["revoked"]:
        return "this client was revoked"
    former, name = await db.get(_FORMER_KEYS) or {}, member["name"]
    await db.put(_FORMER_KEYS, former | {name: [*former.get(name, ()), member["keys"].hex()]})
    hardware = printable(hello.hardware, 120)
    await db.run("UPDATE clients SET keys = ?, hardware = ? WHERE name = ?", hello.keys, hardware, name)
    await db.each(
        "UPDATE invites SET closed = coalesce(closed, ?) WHERE id = ?",
        [(time.time(), invite) for invite, whose in (await db.get(_REPLACING)).items() if whose == name],
    )
    return None


async def former_keys(db: Transaction) -> dict[str, list[bytes]]:
    """The keys that members had before their homes were replaced."""
    stored = convert(await db.get(_FORMER_KEYS) or {}, dict[str, list[str]])
    return {name: list(map(bytes.fromhex, keys)) for name, keys in stored.items()}


async def _member(db: Transaction, name: str) -> sqlite3.Row:
    if found := await db.one("SELECT * FROM clients WHERE name = ?", name := client_name(name)):
        return found
    names = [row["name"] for row in await db.run("SELECT name FROM clients ORDER BY name")]
    raise FedmlxError(f"no client is named {name!r}; the members are: {listing(names, 20) or 'none yet'}")


def valid_name(name: str) -> bool:
    try:
        return client_name(name) == name
    except FedmlxError:
        return False


async def revoke(store: Store, name: str) -> None:
    """A running daemon notices within a second, and looks again before every commit and assignment."""
    async with store.writing() as db:
        found, now = await _member(db, name), time.time()
        await db.run("UPDATE clients SET revoked = coalesce(revoked, ?) WHERE name = ?", now, found["name"])
        await db.run("UPDATE invites SET closed = coalesce(closed, ?) WHERE id = ?", now, found["invite"])


REVOKED = "SELECT name FROM clients WHERE revoked IS NOT NULL"
