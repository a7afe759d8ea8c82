import pytest

from tests.lm import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("lm") / "plain")


@pytest.fixture(scope="session")
def four_bit(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("lm") / "four-bit", bits=4)


@pytest.fixture(autouse=True)
def no_other_model(monkeypatch):
    monkeypatch.delenv("FEDMLX_MODEL", raising=False)
