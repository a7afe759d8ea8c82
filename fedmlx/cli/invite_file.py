"""An invite in a file, as people save one: alone, in a mail that wrapped it, as rich text, or in a settings file."""

import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from fedmlx.errors import FedmlxError
from fedmlx.protocol.invites import Invite

_MOST_CHARACTERS = 2**20
_MOST_LINES = 200  # into which one invite is wrapped


def read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            words = re.findall("[A-Za-z0-9_-]+", file.read(_MOST_CHARACTERS))
    except OSError as error:
        # The path is not repeated, as it may be the invite itself.
        raise FedmlxError(f"cannot read the --invite-file ({error.strerror}); check its path") from None
    found = set()
    for start in (index for index, word in enumerate(words) if word.startswith("fedmlx")):
        for code in accumulate(words[start : start + _MOST_LINES]):  # its checksum tells where an invite ends
            with suppress(FedmlxError):
                found.add(Invite.decode(code).encode())
                break
    if len(found) > 1:
        raise FedmlxError(f"{path} holds {len(found)} invites; leave only this client's")
    if not found:
        raise FedmlxError(f"{path} holds no whole invite; save the line from `fedmlx invite DIR` in it, as UTF-8 text")
    return found.pop()
