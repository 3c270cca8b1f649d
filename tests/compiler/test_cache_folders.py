"""A cache folder that cannot be used is named, with what to do about it."""

import getpass
import os
import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import torch
from support import run_python
from torch._inductor.codecache import code_hash
from torch._inductor.exc import CppCompileError

from meshfuse import internals
from meshfuse.bench.machine import why_cannot_compile
from meshfuse.compiler.cache_folders import why_damaged

KEY = code_hash("")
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
@pytest.mark.parametrize("command", ["doctor", "demo"])
def test_so_is_the_default_one(command, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    (tmp_path / f"torchinductor_{getpass.getuser()}").touch()
    assert_refused(command, TMPDIR=str(tmp_path))


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A whole one, in the cache. It is linked here: a wheel's may have data after its sections."""
    if Path(torch._C.__file__).read_bytes()[:4] != b"\x7fELF":
        pytest.skip("only ELF libraries are examined")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ab").mkdir()
    path, compiler = tmp_path / "ab" / f"{KEY}.so", internals.cpp_compiler()
    subprocess.run([compiler, "-shared", "-xc++", os.devnull, "-o", path], check=True)
    os.utime(path, (0, 0))
    return path


def cut(library, size):
    os.truncate(library, size)
    os.utime(library, (0, 0))


@pytest.mark.parametrize("share", [0.002, 0.01, 0.5, 0.9])
def test_a_library_that_was_cut_short_is_named(library, share):
    assert why_cannot_compile() is None
    cut(library, int(share * library.stat().st_size))
    assert f"ab/{KEY}.so is cut short" in why_cannot_compile()


@pytest.mark.parametrize("name", [f"{KEY}.main.so", f"{KEY}.py"], ids=["so", "py"])
@pytest.mark.parametrize("size", [0, 4096])
def test_a_blank_file_is_named(library, name, size):
    (path := library.with_name(name)).write_bytes(bytes(size))
    os.utime(path, (0, 0))
    assert f"ab/{name} is blank" in why_cannot_compile()


def test_the_users_own_files_are_no_damage(library):
    (own := library.with_name("__init__.py")).touch()
    os.utime(own, (0, 0))
    assert why_damaged() is None


def test_one_that_is_being_written_is_no_damage(library):
    os.truncate(library, 100)
    assert why_damaged() is None


@pytest.mark.parametrize(
    "error",
    [
        ImportError("cannot read file data"),
        AttributeError("no attribute 'call'"),  # of a blank module
        CppCompileError(["g++"], "no vectors"),  # after a probe of the CPU could not be loaded
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failed_compilation_blames_the_cache_only_if_it_is_damaged(library, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(internals, "compile_with_inductor", fail)
    cause = str(error).partition("\n")[0]
    with pytest.raises(RuntimeError, match=re.escape(f"{type(error).__name__}: {cause}")):
        torch.compile(torch.sin, backend="meshfuse")(torch.ones(2))
    cut(library, 100)
    with pytest.raises(RuntimeError, match=f"delete that folder.*{re.escape(cause)}"):
        torch.compile(torch.cos, backend="meshfuse")(torch.ones(2))
