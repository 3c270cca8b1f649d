import pytest

pytest.importorskip("pymetis")


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MESHFUSE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
