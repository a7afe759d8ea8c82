import textwrap

import pytest

from fedmlx import FedmlxError
from fedmlx.protocol.invites import BrokerAccess, Invite

INVITE = Invite(BrokerAccess("mqtts://broker.example:8883", "user", "pass", "PEM\nPEM"), bytes(64), b"secret")


def test_an_invite_is_one_word_that_survives_being_wrapped():
    code = INVITE.encode()
    assert code.replace("-", "").replace("_", "").isalnum()
    assert Invite.decode(" " + "\r\n".join(textwrap.wrap(code, 40)) + "\n") == INVITE


def test_a_damaged_invite_is_called_so():
    code = INVITE.encode()
    for damaged in (code[:-7], code[:60] + "é" + code[61:], code[:20] + code[20].swapcase() + code[21:], "fedmlx1-"):
        with pytest.raises(FedmlxError, match="cut short or mistyped"):
            Invite.decode(damaged)
