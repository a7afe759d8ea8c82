"""An invite in a file, as people save one."""

import textwrap

import pytest

from fedmlx import FedmlxError
from fedmlx.cli.invite_file import read
from fedmlx.protocol.invites import BrokerAccess, Invite
from fedmlx.protocol.keys import Identity

CODE, OTHER = (Invite(BrokerAccess("mqtt://127.0.0.1"), Identity().public.raw, bytes(16)).encode() for _ in range(2))
WRAPPED = textwrap.wrap(CODE, 50)


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{CODE}\r\n\r\n".encode(),
        f'export FEDMLX_INVITE="{CODE}"\nOTHER=1\n'.encode(),
        ("Voilà, for fedmlx:\n" + "".join(f"> {line}\n" for line in WRAPPED) + f"Thanks\n{CODE}").encode("latin-1"),
        ("> " + "\n> ".join(WRAPPED) + "\nSee you").encode(),
        (r"{\rtf1\ansi{\fonttbl\f0\fswiss Helvetica;}\f0\fs24 \cf0 " + CODE + "\\\n}").encode(),
    ],
    ids=["notepad", "settings", "twice in a mail", "wrapped", "textedit"],
)
def test_the_invite_is_found_among_whatever_was_saved_with_it(tmp_path, content):
    (tmp_path / "invite").write_bytes(content)
    assert read(tmp_path / "invite") == CODE


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no whole invite"),
        (CODE[:-3].encode(), "no whole invite"),
        (CODE.encode("utf-16"), "as UTF-8 text"),
        (f"{CODE}\n{OTHER}".encode(), "holds 2 invites"),
    ],
    ids=["empty", "cut short", "utf-16", "two"],
)
def test_a_file_without_exactly_one_invite_is_refused(tmp_path, content, complaint):
    (tmp_path / "invite").write_bytes(content)
    with pytest.raises(FedmlxError, match=complaint):
        read(tmp_path / "invite")


def test_an_invite_given_as_the_path_is_not_repeated(tmp_path):
    with pytest.raises(FedmlxError, match="cannot read the --invite-file") as raised:
        read(tmp_path / CODE)
    assert CODE not in str(raised.value)
