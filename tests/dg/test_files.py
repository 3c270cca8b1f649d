import json
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from meshfuse import dg
from meshfuse.cli.app import app

SQUARE = """$MeshFormat
2.2 0 8
$EndMeshFormat
$PhysicalNames
1
1 1 "the floor"
$EndPhysicalNames
$Nodes
4
1 0 0 0
2 1 0 0
3 1 1 0
4 0 1 0
$EndNodes
$Elements
6
1 1 2 1 1 1 2
2 1 2 7 2 2 3
3 1 2 8 3 1 3
4 2 2 9 1 1 2 3
5 2 2 9 1 1 4 3
6 2 2 10 1 1 4 3
$EndElements
"""


def run(*arguments):
    order = [] if any(str(word).startswith("--order") for word in arguments) else ["--order=2"]
    return CliRunner().invoke(app, ["dg", "run", *order, *map(str, arguments)])


@pytest.fixture
def square(tmp_path):
    (tmp_path / "square.msh").write_text(SQUARE)
    return tmp_path / "square.msh"


def test_names_numbers_inner_groups_and_repeated_elements(square):
    mesh = dg.read_gmsh(square)
    assert mesh.boundary_names == ["the floor", "7"]
    assert mesh.volumes.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4 0 1 0", "4 2 2 0", "element 1 is degenerate: its corners are (0, 0), (1, 1), (2, 2)"),
        ("4 0 1 0", "4 0 nan 0", "element 1 is degenerate"),
        ("4 0 1 0", "4 0 1 1", "plane"),
        ("6 2 2 10 1 1 4 3", "6 3 2 10 1 1 2 3 4", "type quad at (0.5, 0.5, 0)"),
        ("5 2 2 9 1 1 4 3\n6 2 2 10 1 1 4 3\n$EndElements\n", "5 2", "no whole Gmsh file"),
        ("$MeshFormat", "solid", "no whole Gmsh file"),
    ],
)
def test_a_bad_mesh_is_refused_with_its_place(square, old, new, message):
    square.write_text(SQUARE.replace(old, new, 1))
    result = run("--case=wave", "--mesh", square, "--steps=1")
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps=1", "exactly one of --box and --mesh"),
        ("--box=2", "exactly one of --time and --steps"),
        ("--box=0 --steps=1", "at least one cell"),
        ("--box=9999 --dim=3 --steps=1", "20,000,000 elements"),
        ("--box=2 --steps=1 --order=6", "from 1 to 5"),
        ("--box=2 --time=inf", "finite"),
        ("--mesh=absent.msh --steps=1", "absent.msh"),
        ("--box=4 --steps=99 --cfl=9 --no-compile", "in element"),
    ],
)
def test_bad_arguments(arguments, message):
    result = run("--case=vortex", *arguments.split())
    assert result.exit_code in (1, 2)
    assert message in " ".join(result.output.replace("│", " ").split())


def test_a_restart_goes_on_to_the_same_bits(tmp_path):
    common = ["--case=vortex", "--box=3", "--no-compile"]
    run(*common, "--steps=6", "--every=4", "--output", tmp_path / "whole")
    run(*common, "--steps=2", "--output", tmp_path / "parts")
    run(
        *common,
        "--steps=6",
        "--output",
        tmp_path / "parts",
        "--restart",
        tmp_path / "parts/restart.npz",
    )
    whole, parts = (np.load(tmp_path / name / "restart.npz") for name in ("whole", "parts"))
    assert all(np.array_equal(whole[key], parts[key]) for key in whole)
    assert sorted(path.name for path in (tmp_path / "whole").iterdir()) == [
        "restart.npz",
        "solution-000004.vtu",
        "solution-000006.vtu",
        "solution.pvd",
    ]
    other = run(
        "--case=freestream", "--box=3", "--steps=9", "--restart", tmp_path / "parts/restart.npz"
    )
    assert "the label entry differs" in other.output


def test_a_restart_of_version_one_opens(tmp_path):
    space, path = (
        dg.Discretisation(dg.box(1, 2), 2, dg.Wave()),
        Path(__file__).with_name("restart-1.npz"),
    )
    state = dg.read_restart(path, space)
    assert (state.time, state.step) == (0.25, 3)
    torch.testing.assert_close(state.values[:2], space.points)  # so the nodes keep their order
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:500])
    with pytest.raises(dg.InputError, match="cannot read"):
        dg.read_restart(tmp_path / "cut.npz", space)


def test_a_restart_with_a_damaged_header_is_refused(tmp_path):
    space, path = dg.Discretisation(dg.box(8, 2), 2, dg.Wave()), tmp_path / "restart.npz"
    dg.write_restart(path, space, dg.State(torch.cat([space.points[:1], space.points])))
    path.write_bytes(path.read_bytes().replace(b"(3, 128, 6)", b"(3, 128, 6 "))
    with pytest.raises(dg.InputError, match="cannot read"):
        dg.read_restart(path, space)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_vtu_fills_the_mesh_with_upright_cells(tmp_path, dim):
    space = dg.Discretisation(dg.box(2, dim), 3, dg.Wave())
    dg.write_vtu(tmp_path / "a.vtu", space, dg.State(torch.cat([space.points[:1], space.points])))
    data = meshio.read(tmp_path / "a.vtu")
    corners = data.points[data.cells[0].data][..., :dim]
    volumes = np.linalg.det(corners[:, 1:] - corners[:, :1]) / (2 if dim == 2 else 6)
    assert volumes.min() > 0
    assert volumes.sum() == pytest.approx(1)
    assert np.array_equal(data.point_data["v"], data.points)


def test_the_compiled_command_agrees_with_eager(square, tmp_path):
    figures = []
    for flag in ("--compile", "--no-compile"):
        result = run(
            "--case=wave", "--mesh", square, "--time=0.2", flag, "--summary", tmp_path / "s.json"
        )
        assert result.exit_code == 0, result.output
        figures.append(json.loads((tmp_path / "s.json").read_text()))
    assert figures[0]["l2_error"] == pytest.approx(figures[1]["l2_error"], rel=1e-12)
    assert (figures[0]["elements"], figures[0]["volume"]) == (2, pytest.approx(1, rel=1e-14))
    assert figures[0]["compile_seconds"] > figures[1]["compile_seconds"] == 0
