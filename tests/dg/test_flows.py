"""Case files: what they mean, what is refused, and what a run leaves for ParaView."""

import csv
import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
import torch
from support import slow
from typer.testing import CliRunner

from meshfuse import dg
from meshfuse.cli.app import app

pytest.importorskip("pydantic")

MESHES = Path(__file__).with_name("meshes")
EXAMPLE = Path(__file__).parents[2] / "examples/cylinder/cylinder.toml"
# The channel is 2 by 1. The group "duct" holds the floor and the roof, and the plate lies inside.
CASE = """
mesh = "channel.msh"
order = 1
steps = 4
output = "out"
history_every = 2

[stream]
density = 1.4
velocity = [0.3, 0]
pressure = 1.0

[boundaries]
inlet = "farfield"
outlet = "outlet"
duct = "wall"
plate = "interior"

[probes]
middle = [1.2, 0.3]
"""
CLIMB = ("[0.3, 0]", "[0.3, 0.1]")  # so the walls turn the flow


@pytest.fixture(autouse=True)
def beside_the_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("case").mkdir()
    shutil.copy(MESHES / "channel-41.msh", "case/channel.msh")


def invoke(*arguments, status=0):
    command = ["dg", "run", "--no-compile", *map(str, arguments)]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.replace("│", " ").split())


def run(*changes, flags="", status=0):
    text = CASE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    Path("case/flow.toml").write_text(text)
    return invoke("case/flow.toml", *flags.split(), status=status)


def history(folder="case/out"):
    with Path(folder, "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name] or "nan") for row in rows] for name in rows[0]}


def index(folder="case/out"):
    frames = ElementTree.parse(Path(folder, "solution.pvd")).iter("DataSet")
    return {frame.get("file"): float(frame.get("timestep")) for frame in frames}


def files(folder="case/out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_stream_along_the_walls_is_kept_and_shown():
    run(flags="--every=2")
    table = history()
    assert table["step"] == [0, 2, 4]
    assert max(table["residual"]) < 1e-14
    assert table["duct.force_y"] == pytest.approx([0] * 3, abs=1e-14)
    assert index() == {f"solution-00000{2 * at}.vtu": table["time"][at] for at in (1, 2)}
    data = meshio.read("case/out/solution-000004.vtu").point_data
    for name, value in {"density": 1.4, "pressure": 1, "mach": 0.3}.items():
        assert table[f"middle.{name}"] == pytest.approx([value] * 3)
        np.testing.assert_allclose(data[name], value)
    assert table["middle.velocity_x"] == pytest.approx([0.3] * 3)
    np.testing.assert_allclose(data["velocity"] - [0.3, 0, 0], 0, atol=1e-14)
    np.testing.assert_allclose(data["momentum"][:, 0], 0.42)


def test_the_example_turns_the_flow_round_the_cylinder():
    assert "not steady" in invoke(EXAMPLE, "--steps=10", "--order=2", "--output=out")
    table = history("out")
    assert table["nose.pressure"][-1] > 1.3
    assert table["cylinder.force_x"][-1] > 0.3
    assert abs(table["cylinder.force_y"][-1]) < 1e-8


def test_a_steady_run_takes_the_inlets_state_and_the_outlets_pressure():
    inlet = 'inlet = { type = "farfield", density = 2.8, velocity = [0.5, 0] }'
    outlet = 'outlet = { type = "outlet", pressure = 1.02 }'
    changes = ('inlet = "farfield"', inlet), ('outlet = "outlet"', outlet)
    ends = ("steps = 4", "residual = 1e-6\ncfl = 1"), ("every = 2", "every = 20")
    assert "steady, with residual" in run(*changes, *ends, flags="--summary=s.json")
    table, summary = history(), json.loads(Path("s.json").read_text())
    assert table["residual"][-1] <= 1e-6 < table["residual"][-2]
    assert (summary["steady"], summary["steps"]) == (True, table["step"][-1])
    # The gas has the inlet's entropy, and a sound wave from the outlet has slowed it.
    assert table["middle.pressure"][-1] == pytest.approx(1.02, abs=1e-4)
    assert table["middle.density"][-1] == pytest.approx(2.8 * 1.02 ** (1 / 1.4), abs=1e-3)
    assert table["middle.velocity_x"][-1] == pytest.approx(0.5 - 0.02 / 1.98, abs=5e-4)
    before = files()["history.csv"]
    run(*changes, *ends, flags="--restart=case/out/restart.npz")
    assert files()["history.csv"] == before


def test_a_count_may_have_an_exponent():
    run(("steps = 4", "steps = 1e1"), ("every = 2", "every = 5.0"))
    assert history()["step"] == [0, 5, 10]


def test_a_supersonic_outflow_ignores_the_outlets_pressure():
    run(("[0.3, 0]", "[2, 0]"), ('"outlet"', '{ type = "outlet", pressure = 0.5 }'))
    assert max(history()["residual"]) < 1e-14


def test_the_residual_and_the_mach_number_do_not_depend_on_the_units():
    run(CLIMB)
    run(("[0.3, 0]", "[90, 30]"), ("= 1.0", "= 9e4"), flags="--output=si")
    for name in ("residual", "middle.mach"):
        assert history("si")[name] == pytest.approx(history()[name], rel=1e-10)


@pytest.mark.parametrize("back", ["", 'outlet = { type = "periodic", partner = "inlet" }'])
def test_a_periodic_pair_closes_the_channel(back):
    pair = 'inlet = { type = "periodic", partner = "outlet" }'
    run(CLIMB, ('inlet = "farfield"', pair), ('outlet = "outlet"', back), ('"interior"', '"wall"'))
    mesh = dg.read_gmsh("case/channel.msh")
    space = dg.Discretisation(mesh, 1, dg.Euler())
    totals = space.integral(dg.read_initial("case/out/restart.npz", space).values)
    assert totals[[0, 3]].tolist() == pytest.approx([2.8, 5.14], rel=1e-13)  # mass and energy
    assert history()["plate.force_x"][0] > 0.05


@pytest.mark.parametrize("local", ["true", "false"])
def test_a_restart_gives_the_same_bits_and_the_same_history(local):
    changes = CLIMB, ("steps = 4", f"steps = 7\nevery = 3\nlocal_steps = {local}")
    run(*changes, flags="--output=whole")
    run(*changes, flags="--steps=3")
    with Path("case/out/history.csv").open("a") as file:
        file.write("4,0.1,0.5,0,0,1,1,1,1,1\n1")  # a kill leaves later rows, and a part of one
    run(*changes, flags="--restart=case/out/restart.npz")
    parts, whole = files(), files("whole")
    assert parts.keys() == whole.keys()
    assert all(parts[name] == whole[name] for name in whole.keys() - {"restart.npz"})
    ours, theirs = (np.load(f"{folder}/restart.npz")["values"] for folder in ("case/out", "whole"))
    assert ours.tobytes() == theirs.tobytes()


@slow
def test_a_compiled_run_on_a_curved_mesh_resumes_to_the_same_bits():
    for flags in (
        "20 --output=whole",
        "7 --output=parts",
        "20 --output=parts --restart=parts/restart.npz",
    ):
        invoke(EXAMPLE, "--compile", "--summary=s.json", *f"--steps={flags}".split())
        summary = json.loads(Path("s.json").read_text())
        if flags.endswith("whole"):  # the later runs find its graphs in this process
            assert summary["compile_seconds"] > 10 * summary["step_seconds"]
    ours, theirs = (np.load(f"{folder}/restart.npz")["values"] for folder in ("parts", "whole"))
    assert ours.tobytes() == theirs.tobytes()
    assert history("parts") == history("whole")


def test_an_end_on_the_command_line_replaces_the_files_and_keeps_true_time():
    unsteady = CLIMB, ("steps = 4", "time = 1e-3\nresidual = 1e-9")
    run(*unsteady, flags="--steps=4 --output=longer")
    run(CLIMB)
    assert history("longer") == history()
    run(CLIMB, flags="--time=0.5")
    assert (history()["time"][-1], history()["step"][-1] > 4) == (0.5, True)


def test_a_probe_may_be_added_on_a_restart():
    run()
    run(("[probes]", "[probes]\nlow = [1, 0]"), flags="--steps=6 --restart=case/out/restart.npz")
    assert history()["low.mach"] == pytest.approx([math.nan] * 2 + [0.3] * 2, nan_ok=True)


def test_a_run_starts_from_a_result_of_another_order_and_problem():
    run(CLIMB)
    start = ("steps = 4", 'steps = 0\ninitial = "out/restart.npz"')
    assert "it is the input" in run(start, flags="--overwrite", status=1)
    run(start, flags="--order=3 --output=next")
    assert history("next")["step"] == [0]
    assert history("next")["middle.mach"] == pytest.approx(history()["middle.mach"][-1:], rel=1e-12)
    other_gas = ("[stream]", "[gas]\ngamma = 1.3\n[stream]")
    assert "constants entry differs" in run(start, other_gas, flags="--output=b", status=1)


@pytest.mark.parametrize("change", [CLIMB, ('"interior"', '"wall"')])
def test_another_flow_neither_resumes_nor_replaces(change):
    run(flags="--every=1")
    before = files()
    assert "another problem" in run(change, status=1)
    assert "does not fit" in run(change, flags="--restart=case/out/restart.npz", status=1)
    assert files() == before
    run(change, flags="--overwrite --steps=3")
    assert (list(index()), history()["step"]) == (["solution-000003.vtu"], [0, 2, 3])


@pytest.mark.parametrize("name", ["history.csv", "solution.pvd"])
def test_a_strangers_file_is_kept(name):
    run()
    Path("case/out", name).write_text("mine")
    assert "--overwrite" in run(status=1)
    assert files()[name] == b"mine"


def test_a_failed_run_keeps_the_earlier_results():
    run(CLIMB)
    before = files()
    assert "CFL" in run(CLIMB, flags="--cfl=9 --steps=99", status=1)
    assert files() == before
    assert "it is the input" in run(CLIMB, flags="--summary=case/flow.toml --overwrite", status=1)


def test_a_shock_is_named_and_leaves_its_history():
    for _ in range(2):  # what the first run leaves does not keep the second out
        output = run(("[0.3, 0]", "[3, 3]"), flags="--order=3 --steps=99", status=1)
        assert "captures no shocks" in output
        assert "the greatest Mach number was" in output
        assert history()["step"][0] == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("order", "ordre", "ordre is not a setting; did you mean order?"),
        ("density", "Density", "stream.Density is not a setting; did you mean density?"),
        ("[probes]", "[probe]", "did you mean probes?"),
        ("duct =", "dcut =", "no boundary 'dcut'; did you mean duct?"),
        ('"wall"', '"wal"', "did you mean wall?"),
        ('"outlet"', '{ type = "outlet", presure = 1 }', "did you mean pressure?"),
        ('"outlet"', '{ type = "outlet", density = 1 }', "takes no density"),
        ('"outlet"', '"periodic"', "name the other side"),
        ('"outlet"', '{ type = "periodic", partner = "inlt" }', "did you mean inlet?"),
        ('"outlet"', '{ type = "periodic", partner = "inlet" }', "two conditions"),
        ('"outlet"', '"interior"', "cannot be"),
        ('plate = "interior"', "", "[boundaries] lacks 'plate'"),
        ('inlet = "farfield"', "", "[boundaries] lacks 'inlet'"),
        ("duct =", "floor =", "[boundaries] lacks 'duct'"),
        ("[0.3, 0]", "[0,3, 0]", "stream.velocity has 3 components"),
        ("= 1.4", "= true", "stream.density: input should be a valid number"),
        ("= 1.4", "= -1.4", "greater than 0"),
        ("= 1.4", "= nan", "finite"),
        ("= 1.4", "= 1,4", "is not TOML"),
        ("steps = 4", "", "nothing ends the run"),
        ("steps = 4", "time = 1\nlocal_steps = true", "no true time"),
        ("[1.2, 0.3]", "[1.2, 1.1]", "'middle' at (1.2, 1.1) lies outside"),
        ("steps = 4", "steps = 4.5", "steps: input should be a valid integer"),
        ('"out"', '""', "output: the path is empty"),
        ('"out"', r'"runs\try"', "output: a backslash"),
        ("channel.msh", "chanel.msh", "relative to the case file"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(old, new, message):
    output = run((old, new), status=1)
    assert message in output
    assert "case/flow.toml" in output
    assert not Path("case/out").exists()


def test_outer_faces_in_no_group_are_refused():
    box = dg.box(1, 2)
    meshio.Mesh(box.vertices, [("triangle", box.elements)]).write("box.msh", "gmsh22")
    output = run((CASE[CASE.index("[boundaries]") :], ""), flags="--mesh=box.msh", status=1)
    assert "4 outer faces" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "exactly one of a case file and --case"),
        ("a.toml --case=wave", "exactly one of a case file and --case"),
        ("a.toml --box=2", "a case file names its mesh"),
        ("--case=wave --box=2 --steps=1", "needs --order"),
    ],
)
def test_options_that_do_not_go_together(arguments, message):
    assert message in invoke(*arguments.split(), status=2)


def test_an_exact_case_on_a_mesh_says_that_it_has_no_walls():
    output = invoke("--case=freestream", "--order=1", "--steps=1", "--mesh=case/channel.msh")
    assert "No boundary was a wall" in output


def test_local_steps_are_each_elements_own():
    box = dg.box(4, 2)
    space = dg.Discretisation(dg.Mesh(box.vertices**2, box.elements), 1, dg.Wave())
    start = dg.State(torch.cat([space.points[:1], 0 * space.points]))
    shared, local = (
        next(dg.Solver(space, cfl=1e-6, compile=False, local_steps=flag).steps(start)).values[1]
        for flag in (False, True)
    )
    expected = space.inradii / space.inradii.min()
    torch.testing.assert_close(local.mean(1) / shared.mean(1), expected, rtol=1e-4, atol=0)


def test_an_outlet_needs_a_gas():
    with pytest.raises(dg.InputError, match="pressure of a gas"):
        dg.Discretisation(dg.box(1, 2), 1, dg.Wave(), {"x1": dg.Outlet(1.0)})
