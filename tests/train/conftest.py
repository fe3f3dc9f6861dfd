import pytest


@pytest.fixture(autouse=True)
def private_token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWISE_TOKENS", str(tmp_path / "cache"))
