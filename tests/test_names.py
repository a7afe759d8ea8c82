"""Clients named in the world's scripts."""

# ruff: noqa: RUF001

import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmlx import FedmlxError, simulate
from fedmlx.cli.printing import print_csv, print_table
from fedmlx.text import client_name
from tests.support import linear

NAMES = {
    "Hindi": "मुंबई अस्पताल-2",
    "Hindi, with a nukta": "\u0917\u093cाज\u093cियाबाद",
    "Tamil": "கோயம்புத்தூர்",
    "Thai": "เชียงใหม่",
    "Khmer": "ភ្នំពេញ",
    "Burmese": "မြို့တော်",
    "Tibetan": "ལྷ་ས་",
    "Persian": "خرم\u200cآباد",
    "Sinhala": "ශ්\u200dරී ලංකා",
    "Malayalam": "കണ്ണൂര്\u200d",
    "Bengali": "র\u200d্যাব",
    "Arabic": "مَكَّة",
    "Hebrew": "ג\u05f3לג\u05f3וליה",
    "Yoruba": "Ọ\u0300yọ\u0301",
    "Vietnamese": "Đà Nẵng",
    "Catalan": "Paral·lel",
    "Japanese": "葛\U000e0100城・病院",
    "Korean": "서울",
}


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_a_name_is_one_however_its_marks_are_encoded_and_is_printed_whole(name, capsys):
    composed, decomposed = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    assert client_name(name) == client_name(decomposed) == client_name(composed) == composed
    print_table([[composed]])
    print_csv([[composed]])
    assert capsys.readouterr().out == f"{composed}\n" * 2


@pytest.mark.parametrize(
    "name",
    [
        *("", "..", "क/ख", "क\\ख", "क\n", "क\x1b[2J", "क\u202eख", "क\u2028ख", "क\u200bख", "क\udc80", "क" * 65),
        *("\u093fक", "क \u093f", "\u200cم", "م\u200c\u200cم", "x" + "\u0336" * 9),  # marks on nothing, or in heaps
        *("ad\u200cmin", "admin\u200d", "admin\ufe0f", "ad\u034fmin"),  # which all look like admin
    ],
    ids=ascii,
)
def test_a_name_that_could_mislead_a_path_a_terminal_or_a_reader_is_refused(name):
    with pytest.raises(FedmlxError, match="cannot name a client"):
        client_name(name)


@given(st.text("almsu_9é٣ .@-/", max_size=6))
def test_without_marks_the_names_are_those_of_the_first_release(name):
    if re.fullmatch(r"\w([\w .@-]{0,62}[\w-])?", name):
        assert client_name(name) == name
    else:
        with pytest.raises(FedmlxError):
            client_name(name)


def test_marks_take_no_room_in_a_table(capsys):
    print_table([["ที่", 1], ["abc", 2]])
    assert capsys.readouterr().out == "ที่    1\nabc  2\n"


@pytest.mark.usefixtures("either_way")
async def test_such_clients_train_find_their_homes_again_and_are_listed_in_any_locale(tmp_path, processes, monkeypatch):
    names = [NAMES[script] for script in ("Persian", "Thai", "Vietnamese")]
    for total, form in enumerate(("NFD", "NFC"), 1):
        shards = {unicodedata.normalize(form, name): linear.SHARDS["a"] for name in names}
        history = (await simulate(linear.task, shards, linear.config(total), state=tmp_path)).history
    assert [[client["name"] for client in row["clients"]] for row in history] == [sorted(names)] * 2
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    listed = processes.output("clients", ".", "--state", tmp_path)
    assert all(name in listed for name in names)


@pytest.mark.parametrize("keys", [("Zo\u00eb", "Zoe\u0308"), (1, "1")])
async def test_two_shards_for_one_name_are_refused_and_neither_is_dropped(keys):
    with pytest.raises(FedmlxError, match="both name the client"):
        await simulate(linear.task, dict.fromkeys([*keys, "other"], linear.SHARDS["a"]), linear.config(1))
