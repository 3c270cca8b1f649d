"""A cache folder that cannot be used is named, with what to do about it."""

import getpass
from importlib import metadata

import pytest
from support import run_python

installed = pytest.mark.skipif(
    not metadata.entry_points(group="torch_dynamo_backends", name="meshfuse"),
    reason="without its entry point, meshfuse imports the compiler, which needs the folder at once",
)


def assert_refused(command, **environment):
    finished = run_python("-m", "meshfuse", *command.split(), **environment)
    assert finished.returncode == 1
    assert "change TORCHINDUCTOR_CACHE_DIR" in finished.stderr
    assert "Traceback" not in finished.stderr


@installed
@pytest.mark.parametrize("command", ["doctor", "dg run --case=wave --box=2 --order=1 --steps=1"])
def test_a_cache_that_cannot_be_written_is_named(command, tmp_path):
    (tmp_path / "file").touch()
    assert_refused(command, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "file" / "cache"))


@installed
def test_so_is_the_default_one(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    (tmp_path / f"torchinductor_{getpass.getuser()}").touch()
    assert_refused("demo", TMPDIR=str(tmp_path))
