"""Curved elements: their shapes, what the scheme keeps on them, and what is refused."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, Traced, slow

from meshfuse import dg
from meshfuse.dg.cases import freestream, vortex, wave
from meshfuse.dg.mesh import mapped
from meshfuse.dg.shapes import node_steps

MESHES = Path(__file__).with_name("meshes")
SAMPLES = Path(os.environ.get("MESHFUSE_MESHES", Path(__file__).parents[3] / "shared/meshes"))
CYLINDER = Path(__file__).parents[2] / "examples/cylinder/cylinder.msh"
SIDES = {f"{axis}0": dg.Periodic(f"{axis}1") for axis in "xyz"}


def ripple(points):
    """It bends every face, also those of the box's sides, which stay periodic."""
    return points + 0.03 * np.sin(2 * np.pi * np.roll(points, 1, 1) + 1)


def dent(points):
    """It bends only the elements below x = 1/2."""
    bump = np.maximum(0.5 - points[:, :1], 0) * np.sin(3 * points[:, 1:].sum(1, keepdims=True))
    return points + 0.2 * bump


def shuffled_box(cells, dim):
    box = dg.box(cells, dim)
    new = np.random.default_rng(0).permutation(len(box.vertices))
    faces = {name: new[box.face_vertices(slots)] for name, slots in box.named.items()}
    return dg.Mesh(box.vertices[new.argsort()], new[box.elements], faces)


def noisy_gas(space):
    values = freestream(space.mesh).exact(space.points, None)
    return values * (1 + 0.05 * torch.rand_like(values))


def test_nodes_are_in_gmshs_order():
    """As the figures of Gmsh's manual number them."""
    triangle = "00 40 04 10 20 30 31 22 13 03 02 01 11 21 12"
    tetrahedron = "000 200 020 002 100 110 010 001 011 101"
    for dim, order, expected in ((2, 4, triangle), (3, 2, tetrahedron)):
        assert ["".join(map(str, row[1:])) for row in node_steps(dim, order)] == expected.split()


@pytest.mark.parametrize(
    ("path", "volume", "tolerance"),
    [
        (CYLINDER, math.pi * (100 - 0.25), 1e-5),
        (MESHES / "ball-2.msh", math.pi / 6, 1e-2),
        (MESHES / "ball-5.msh", math.pi / 6, 1e-4),
        (SAMPLES / "periodic-annulus-sector-o3.msh", math.pi / 2, 1e-5),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_gmshs_curved_meshes_have_their_volume_and_keep_a_free_stream(path, volume, tolerance):
    if not path.parent.is_dir():
        pytest.skip("set MESHFUSE_MESHES to a folder with scikit-fem's and MFEM's sample meshes")
    mesh = dg.read_gmsh(path)
    assert mesh.volumes.sum() == pytest.approx(volume, rel=tolerance)
    gas, exact = freestream(mesh)
    for order in (1, 3):
        space = dg.Discretisation(mesh, order, gas, dict.fromkeys(mesh.named, dg.FarField(exact)))
        state = exact(space.points, None)
        assert space.integral(state[0]) == pytest.approx(mesh.volumes.sum(), rel=1e-13)
        assert space.error(0 * state[:1], lambda *_: [1.0], 0) ** 2 == pytest.approx(volume, 1e-2)
        assert (space.rate(state, None) * space.inradii[:, None]).abs().max() < 1e-12


@pytest.mark.parametrize("motion", [ripple, dent])
@pytest.mark.parametrize(
    ("dim", "shape", "order"), [(2, 2, 1), (2, 3, 5), (2, 8, 2), (3, 2, 3), (3, 4, 2)]
)
def test_a_free_stream_is_kept_and_all_fields_are_conserved(dim, shape, order, motion):
    mesh = mapped(shuffled_box(2, dim), shape, motion)
    gas, exact = freestream(mesh)
    sides = dict(list(SIDES.items())[:dim]) if motion is ripple else {}
    open_space = dg.Discretisation(mesh, order, gas, sides, default=dg.FarField(exact))
    assert open_space.rate(exact(open_space.points, None), None).abs().max() < 1e-11

    space = dg.Discretisation(mesh, order, gas, sides)
    state = noisy_gas(space)
    rate = space.rate(state, None)
    assert rate.abs().mean() > 0.1
    change = space.integral(rate)
    for wall in [] if sides else mesh.named:  # the walls take what momentum the gas loses
        change[1:-1] += space.force(state, wall, ambient=0.7)
    assert change.abs().max() < 1e-13


def test_the_force_of_a_gas_at_rest_is_its_pressure_times_the_walls_shadow():
    space = dg.Discretisation(dg.read_gmsh(MESHES / "ball-5.msh"), 2, dg.Euler())
    state = torch.zeros(5, *space.points.shape[1:], dtype=torch.float64)
    state[0], state[4] = 1, 3 / 0.4
    assert space.force(state, "sphere", 1.0).tolist() == pytest.approx([math.pi / 2] * 3, rel=1e-3)


@pytest.mark.parametrize(("dim", "cells", "order"), [(2, 8, 3), (2, 6, 4), (3, 3, 2)])
def test_a_wave_converges_on_curved_elements(dim, cells, order):
    errors = []
    for count in (cells, 2 * cells):
        equation, exact = wave(box := dg.box(count, dim))
        mesh = mapped(box, 3, ripple)
        space = dg.Discretisation(mesh, order, equation, default=dg.FarField(exact))
        start = dg.State(exact(space.points, 0.0))
        *_, end = dg.Solver(space, cfl=1.0, compile=False).steps(start, 0.3 if dim == 2 else 0.06)
        errors.append(space.error(end.values, exact, end.time))
    assert math.log2(errors[0] / errors[1]) > order + 0.5


@pytest.mark.parametrize("dim", [2, 3])
def test_straight_elements_are_as_in_a_straight_mesh(dim):
    box = dg.box(4, dim)
    assert mapped(box, 3, lambda points: 1e3 + 0.1 * points).curves is None
    mesh = mapped(box, 2, dent)
    is_left = box.corners()[..., 0].mean(1) < 0.5
    assert is_left[mesh.curves.elements].all()
    straight = dg.Mesh(mesh.vertices, mesh.elements)
    assert straight.fingerprint != mesh.fingerprint
    spaces = [dg.Discretisation(own, 2, dg.Euler()) for own in (mesh, straight)]
    state = noisy_gas(spaces[0])
    ours, theirs = (space.rate(state, None) for space in spaces)
    torch.testing.assert_close(ours[:, ~is_left], theirs[:, ~is_left], rtol=1e-13, atol=1e-13)
    assert (ours - theirs).abs().max() > 0.01


@pytest.mark.parametrize(
    ("dim", "motion"), [(2, ripple), *(pytest.param(3, m, marks=slow) for m in (dent, ripple))]
)
def test_the_backend_joins_curved_faces_in_one_graph(dim, motion):
    mesh = mapped(dg.box(2, dim), 2, motion)
    gas, exact = vortex(mesh)
    space = dg.Discretisation(mesh, 2, gas, default=dg.FarField(exact), device=DEVICE)
    time, backend = space.points.new_full((), 0.1), Traced()
    state = exact(space.points, time)
    ours = torch.compile(space.rate, backend=backend, fullgraph=True)(state, time)
    torch.testing.assert_close(ours, space.rate(state, time), rtol=1e-12, atol=1e-12)
    groups = len(space._interiors) + len(space._boundaries)
    assert f"merged {groups} scatters" in str(backend.report)
    assert f"kept {dim + 2} fields apart" in str(backend.report)


def triangle(middle):
    """Of order two, with the node of its lowest edge at `middle`."""
    return [(0, 0), (1, 0), (0, 1), middle, (0.5, 0.5), (0, 0.5)]


@pytest.mark.parametrize(
    ("middle", "where"), [((0.5, 0.3), "(1, 0)"), ((0.2, 0), "(0, 0)"), ((0.5, math.nan), "(0.333")]
)
@pytest.mark.filterwarnings("error")
def test_a_tangled_element_is_refused_with_its_position(middle, where):
    assert dg.Mesh(triangle((0.5, 0.24)), [range(6)]).volumes == pytest.approx(0.5 - 0.16)
    with pytest.raises(dg.InputError, match=r"element 0 is tangled.*HighOrderOptimize") as refusal:
        dg.Mesh(triangle(middle), [range(6)])
    assert where in str(refusal.value)


def test_a_tangle_inside_a_tetrahedron_is_found():
    points = node_steps(3, 4)[:, 1:] / 4
    points[-1] += 0.2  # the only node inside, so the corners and the faces stay as they were
    with pytest.raises(dg.InputError, match="tangled"):
        dg.Mesh(points, [range(35)])


def test_a_face_with_two_curves_is_refused():
    points = [*triangle((0.5, 0.1)), (0, -1), (0.5, -0.1), (0.5, -0.5), (0, -0.5)]
    assert len(dg.Mesh(points, [range(6), (0, 1, 6, 3, 8, 9)]).curves.elements) == 2
    with pytest.raises(dg.InputError, match=r"face at \(0.5, 0\) give it different curves"):
        dg.Mesh(points, [range(6), (0, 1, 6, 7, 8, 9)])


def test_periodic_sides_with_different_curves_are_refused():
    def bulge(points):
        return points + [0.1, 0] * points[:, :1] * np.sin(np.pi * points[:, 1:])

    with pytest.raises(dg.InputError, match="curved otherwise than its partner"):
        dg.Discretisation(mapped(dg.box(1, 2), 2, bulge), 2, dg.Wave(), {"x0": dg.Periodic("x1")})


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        (["20 0 1 2 3 4 4 5 5 6 6"], "SecondOrderIncomplete = 0"),
        (["9 0 1 2 3 4 5 6", "2 0 2 3 7"], "others have 6 nodes"),
    ],
)
def test_incomplete_and_mixed_elements_are_refused(elements, message, tmp_path):
    nodes = [f"{x} {y} 0" for x, y in [*triangle((0.5, 0)), (1, 1)]]
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat"]
    for name, rows in (("Nodes", nodes), ("Elements", elements)):
        numbered = [f"{at} {row}" for at, row in enumerate(rows, 1)]
        lines += [f"${name}", str(len(rows)), *numbered, f"$End{name}"]
    (tmp_path / "a.msh").write_text("\n".join(lines) + "\n")
    with pytest.raises(dg.InputError, match=message):
        dg.read_gmsh(tmp_path / "a.msh")


@pytest.mark.parametrize("dim", [2, 3])
def test_probes_in_curved_elements_and_on_their_faces(dim):
    space = dg.Discretisation(mapped(dg.box(2, dim), 3, ripple), 3, dg.Wave())
    points = ripple(np.random.default_rng(0).uniform(-0.3, 1.3, (8, dim)).clip(0, 1))
    probes = dg.Probes(space, {str(at): point for at, point in enumerate(points)})
    np.testing.assert_allclose(probes(space.points).T, points, atol=1e-9)
