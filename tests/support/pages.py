"""The manual's pages, as code blocks and the text around them."""

import re

from tests.support.processes import ROOT

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def blocks(page, language):
    return [code for named, code in _BLOCK.findall((ROOT / page).read_text()) if named == language]


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())
