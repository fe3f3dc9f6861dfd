import pytest

from rankwise.train.run import sizes
from tests.train.command import save_model
from tests.train.texts import TEXT


@pytest.fixture(autouse=True)
def private_token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWISE_TOKENS", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sizes, "usable_cores", lambda: 1)
    save_model("model")
    (tmp_path / "data.txt").write_text(TEXT[:8000], encoding="utf-8")
    (tmp_path / "held.txt").write_text(TEXT[8000:8500], encoding="utf-8")
    return tmp_path
