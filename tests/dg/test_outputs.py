"""What the command may replace, and what an interrupted run leaves."""

import errno
import os
import shutil
from pathlib import Path

import meshio
import numpy as np
import pytest
from typer.testing import CliRunner

from meshfuse import dg
from meshfuse.cli.app import app
from meshfuse.dg import storage
from meshfuse.outputs import locked

HERE = Path(__file__).parent
VORTEX = "--case=vortex --box=2 --order=1"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(arguments, status=0):
    """Of an option that `arguments` repeats, the last is passed on."""
    options = {word.split("=")[0]: word for word in ["--output=out", *arguments.split()]}
    command = ["dg", "run", "--no-compile", *options.values()]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def frames():
    return [int(path.stem.split("-")[1]) for path in sorted(Path("out").glob("*.vtu"))]


def files():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("other", ["--case=freestream", "--box=3", "--order=2"])
@pytest.mark.parametrize("lost", [None, "restart.npz"])
def test_another_problem_needs_overwrite_and_then_replaces_the_whole_series(other, lost):
    run(f"{VORTEX} --steps=4 --every=2")
    Path("out/notes.txt").write_text("mine")
    if lost:
        Path("out", lost).unlink()
    before = files()
    assert "another problem" in run(f"{VORTEX} {other} --steps=3", 1)
    assert files() == before
    run(f"{VORTEX} {other} --steps=3 --overwrite")
    assert (frames(), Path("out/notes.txt").read_text()) == ([3], "mine")


def test_the_same_problem_replaces_its_series_from_where_it_starts():
    run(f"{VORTEX} --steps=2 --every=1 --summary=out/s.json")
    shutil.copy("out/restart.npz", "kept.npz")
    run(f"{VORTEX} --steps=6 --every=2 --restart=out/restart.npz --summary=out/s.json")
    assert frames() == [1, 2, 4, 6]
    run(f"{VORTEX} --steps=3 --restart=kept.npz")
    assert frames() == [1, 2, 3]
    run(f"{VORTEX} --steps=2")
    assert frames() == [2]


def test_a_run_that_fails_before_it_saves_destroys_nothing():
    run(f"{VORTEX} --steps=4 --every=2")
    before = files()
    assert "CFL" in run(f"{VORTEX} --steps=99 --cfl=9", 1)
    assert files() == before


@pytest.mark.parametrize("name", ["out/restart.npz", "out/solution-000009.vtu", "s.json"])
def test_a_strangers_file_is_kept(name):
    run(f"{VORTEX} --steps=1")
    Path(name).write_text("mine")
    assert "--overwrite" in run(f"{VORTEX} --steps=1 --summary=s.json", 1)
    assert Path(name).read_text() == "mine"


def test_the_summary_of_another_problem_is_kept():
    run(f"{VORTEX} --steps=1 --summary=s.json")
    assert "summary of another" in run(f"{VORTEX} --box=3 --steps=1 --summary=s.json --output=b", 1)


@pytest.mark.parametrize(
    "name", ["a.msh", "kept.npz", "out/restart.npz", "out/solution-000002.vtu"]
)
def test_the_summary_never_replaces_an_input_or_the_solution(name):
    shutil.copy(HERE / "meshes/channel-41.msh", "a.msh")
    problem = "--case=wave --order=1 --mesh=a.msh"
    run(f"{problem} --steps=1")
    shutil.copy("out/restart.npz", "kept.npz")
    before = files()
    assert "cannot write" in run(
        f"{problem} --steps=2 --restart=kept.npz --overwrite --summary={name}", 1
    )
    assert files() == before


def test_a_folder_has_one_run_at_a_time():
    with locked("out"):
        assert "another run is writing" in run(f"{VORTEX} --steps=1", 1)
    assert not frames()


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize(("owner", "name"), [(meshio.vtu, "write"), (storage, "write_archive")])
def test_a_full_disk_is_one_line_and_loses_no_frame(monkeypatch, owner, name, step):
    write, calls = getattr(owner, name), []

    def until_full(*arguments):
        calls.append(name)
        if 2 * len(calls) == step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, until_full)
        last = run(f"{VORTEX} --steps=6 --every=2", 1).splitlines()[-1]
    assert last.startswith("Error: ")
    assert os.strerror(errno.ENOSPC) in last
    (draft := Path("out/.restart.npz.0123456789ab.partial")).write_text("left by a kill")
    run(f"{VORTEX} --steps=6 --every=2" + " --restart=out/restart.npz" * (step > 2))
    assert frames() == [2, 4, 6]
    assert not draft.exists()


def test_a_folder_of_version_one_resumes():
    """`run-1` holds two steps, and was written when the mesh's ends were not yet periodic."""
    shutil.copytree(HERE / "run-1", "out")
    shutil.copy(HERE / "meshes/channel-22.msh", "a.msh")
    problem, old = "--case=vortex --order=1 --mesh=a.msh", dict(np.load("out/restart.npz"))
    assert "another problem" in run(f"{problem} --case=freestream --steps=1", 1)
    run(f"{problem} --steps=2 --restart=out/restart.npz --output=copy")
    new = np.load("copy/restart.npz")
    assert (old.pop("version"), new["version"]) == (1, 2)
    assert all(np.array_equal(old[key], new[key]) for key in old)
    for steps in (3, 4):
        run(f"{problem} --steps={steps} --restart=out/restart.npz")
    assert frames() == [2, 3, 4]


@pytest.mark.parametrize(
    ("kind", "same", "other"), [(dg.Euler, 1.4, 5 / 3), (dg.Wave, 1, 340.0)], ids=["gamma", "c"]
)
def test_a_restart_records_the_equations_constants(kind, same, other):
    first, second, third = (
        dg.Discretisation(dg.box(1, 2), 1, kind(value)) for value in (same, float(same), other)
    )
    values = first.points[:1].repeat(len(first.equation.names(2)), 1, 1)
    dg.write_restart("r.npz", first, dg.State(values))
    assert dg.read_restart("r.npz", second).values.equal(values)
    with pytest.raises(dg.InputError, match=f"constants entry differs.*{same}.*{other}"):
        dg.read_restart("r.npz", third)


@pytest.mark.parametrize("change", [{"values": np.ones((3, 5, 3))}, {"time": np.nan}])
def test_a_restart_with_senseless_entries_is_refused(change):
    space = dg.Discretisation(dg.box(1, 2), 1, dg.Wave())
    dg.write_restart("r.npz", space, dg.State(space.points[:1].repeat(3, 1, 1)))
    np.savez("r.npz", **(dict(np.load("r.npz")) | change))
    with pytest.raises(dg.InputError, match="no whole restart file"):
        dg.read_restart("r.npz", space)
