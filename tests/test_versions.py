import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version
from support import run_python
from typer.testing import CliRunner

from meshfuse import internals
from meshfuse.cli.app import app
from meshfuse.versions import TESTED, IncompatibleVersionError, is_tested

ROOT = Path(__file__).parents[1]


def pins(which):
    lines = (ROOT / f"constraints-{which}.txt").read_text()
    return {name: Version(pin) for name, pin in re.findall(r"^(\S+)==(\S+)", lines, re.MULTILINE)}


@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.9.1", False), ("2.11.0", True), ("2.16.3+cu130", True), ("2.17.0a0+git1f", False)],
)
def test_the_range_takes_patch_releases(version, expected):
    assert is_tested("torch", version) == expected


def test_the_make_targets_install_the_ends_of_the_tested_range():
    for package, ends in TESTED.items():
        assert tuple(pins(which)[package].release[:2] for which in ("oldest", "newest")) == ends


def test_the_oldest_versions_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("graphcast", "distributed", "dg"))
    oldest = pins("oldest")
    for lines in (project["dependencies"], *extras):
        for requirement in map(Requirement, lines):
            [bound], pin = requirement.specifier, oldest[requirement.name]
            release = Version(bound.version).release
            assert (*pin.release, 0)[: len(release)] == release, requirement


@pytest.mark.parametrize(("package", "title"), [("torch", "PyTorch"), ("triton", "Triton")])
def test_doctor_names_an_untested_version(monkeypatch, package, title):
    monkeypatch.setattr(f"{package}.__version__", "{}.{}.0".format(*TESTED[package][1]))
    assert f"{title} {sys.modules[package].__version__} is un" not in doctor()
    monkeypatch.setattr(f"{package}.__version__", "9.0.0")
    assert re.search(f"{title} 9.0.0 is untested.* pip install '{package}>=.*,<", doctor())


def doctor():
    return CliRunner().invoke(app, ["doctor"]).output


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("torch._dynamo.maybe_mark_dynamic", lambda: internals.mark_varying(None, 0)),
        ("torch._C._are_functorch_transforms_active", lambda: internals.is_transforming()),
        ("torch._foreach_copy_", lambda: internals.copy_each([], [])),
    ],
)
def test_a_name_that_is_gone_is_one_clear_error(monkeypatch, name, call):
    monkeypatch.delattr(name)
    with pytest.raises(IncompatibleVersionError, match=f"has no {name}, .* pip install 'torch>="):
        call()


def test_a_module_that_is_gone_is_the_same_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.runtime.cache_dir_utils", None)
    with pytest.raises(IncompatibleVersionError, match=r"has no torch\S*\.cache_dir_utils,"):
        internals.compile_cache_folder()


def test_a_name_that_is_gone_reaches_the_caller_of_the_backend(monkeypatch):
    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx_inner")
    with pytest.raises(RuntimeError, match=r"has no torch\S*\.compile_fx_inner, which meshfuse"):
        torch.compile(torch.sin, backend="meshfuse")(torch.ones(2))


def test_a_name_that_the_import_needs_is_the_same_error():
    finished = run_python("-c", "import torch; del torch._C._is_alias_of; import meshfuse")
    assert "has no torch._C._is_alias_of, which meshfuse needs" in finished.stderr.splitlines()[-1]


def test_other_errors_are_left_as_they_are():
    with pytest.raises(AttributeError, match="'str' object has no attribute 'node'"):
        internals.size_hint("not a size")
    with pytest.raises(AttributeError, match="misspelt"):
        internals.map_tensors(lambda _: torch.misspelt, torch.ones(1))
