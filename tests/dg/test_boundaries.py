"""Which faces meet, which take a condition, and which meshes cover a place twice."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import Traced

from meshfuse import dg
from meshfuse.dg.running import Run
from meshfuse.distributed import World

GAS, SQUARE = dg.Euler(), dg.box(4, 2)  # vertex 5 i + j is at (i / 4, j / 4)
STREAM = torch.tensor([1, 0.3, 0, 2.545], dtype=torch.float64)
FAR = dg.FarField(lambda points, time: STREAM)
ENDS = [(20 + j, j) for j in range(5)]  # each vertex of the right side, and that of the left


def column(i, rows=range(4), first=0):
    return [(first + 5 * i + j, first + 5 * i + j + 1) for j in rows]


def square(groups=None, **more):
    return dg.Mesh(SQUARE.vertices, SQUARE.elements, groups, **more)


def stream_rate(mesh, conditions=None, **more):
    """The space, and how fast the mass of each element changes in a uniform stream along x."""
    space = dg.Discretisation(mesh, 3, GAS, conditions, **more)
    rate = space.rate(STREAM[:, None, None] * torch.ones_like(space.points[0]), None)
    weights = torch.tensor(space._reference.mass.sum(0))
    return space, rate[0] @ weights * torch.tensor(mesh.volumes)


def blocked(mesh, conditions=None, **more):
    """The height of the walls that the stream runs into, and of those that it runs away from."""
    _, gains = stream_rate(mesh, conditions, **more)
    heights = gains.clamp(min=0).sum() / 0.3, gains.clamp(max=0).sum() / -0.3
    return [round(float(height), 9) for height in heights]


def side_by_side(first, second, shift, groups=None, **more):
    vertices = [*first.vertices, *(second.vertices + shift)]
    elements = [*first.elements, *(second.elements + len(first.vertices))]
    return dg.Mesh(vertices, elements, groups, **more)


def test_a_condition_reaches_faces_that_are_in_other_groups_too():
    mesh = square({"probe": column(0, [1]), "ends": column(0) + column(4), "in": column(0)})
    assert blocked(mesh, {"ends": FAR}) == [0, 0]
    assert blocked(mesh, {"in": FAR, "ends": dg.FarField(FAR.state)}) == [0, 0]
    assert blocked(mesh, {"in": FAR}) == [1, 0]
    with pytest.raises(
        dg.InputError, match=r"\(0, 0.375\) has two conditions, from 'ends' and 'pr"
    ):
        blocked(mesh, {"ends": FAR, "probe": dg.Wall()})


def test_a_periodic_side_conflicts_with_a_wall_on_part_of_it():
    mesh = square({"in": column(0), "out": column(4), "lip": column(4, [0])})
    with pytest.raises(dg.InputError, match="two conditions"):
        blocked(mesh, {"in": dg.Periodic("out"), "lip": dg.Wall()})


def test_inner_faces_are_a_wall_on_both_sides_only_if_a_condition_says_so():
    mesh = square({"plate": column(2, [1, 2]), "ends": column(0) + column(4), "in": column(0)})
    assert mesh.boundary_names == ["ends", "in"]
    assert blocked(mesh, {"ends": FAR, "plate": dg.Wall()}) == [0.5, 0.5]
    assert blocked(mesh, {"ends": FAR}) == [0, 0]
    with pytest.raises(dg.InputError, match=r"\(0.5, 0.375\) lies inside"):
        blocked(mesh, {"in": dg.Periodic("plate")})


def test_a_named_face_that_cuts_through_elements_is_refused_but_one_outside_is_not():
    vertices = [*SQUARE.vertices, (2, 0), (2, 1)]
    groups = {"plate": [*column(0), (11, 13)], "wall": [*column(4), (25, 26)]}
    mesh = dg.Mesh(vertices, SQUARE.elements, groups)
    assert blocked(mesh, {"wall": dg.Wall()}) == [1, 1]
    with pytest.raises(dg.InputError, match=r"'plate' at \(0.5, 0.5\) is no face of an element"):
        blocked(mesh, {"plate": dg.Wall()})


@pytest.mark.parametrize("faces", [[(0, 1, 2), (3, 4, 5)], [(0.5, 1)], [(0, 25)], [(0, -1)]])
def test_faces_that_are_no_pairs_of_vertices(faces):
    with pytest.raises(dg.InputError, match="'in': face"):
        square({"in": faces})


def test_the_meshs_periodic_sides_hold_unless_a_condition_names_them():
    mesh = square({"in": column(0), "out": column(4), "lip": column(4, [0])}, periodic=[ENDS])
    assert blocked(mesh) == [0, 0]
    assert blocked(mesh, {"out": dg.Periodic("in")}) == [0, 0]
    assert blocked(mesh, {"in": dg.Wall(), "out": dg.Wall()}) == [1, 1]
    assert blocked(mesh, {"in": FAR}) == [1, 0]  # the other side takes the default
    assert blocked(mesh, {"lip": dg.Wall()}) == [0.25, 0.25]


@pytest.mark.parametrize(
    "periodic",
    [
        [[(20 + j, 4 - j) for j in range(5)]],  # upside down
        [[(20, 0), (21, 2), (22, 1), (23, 3), (24, 4)]],  # shuffled
        [[(20 + j, 10 + j) for j in range(5)]],  # to inner faces
    ],
)
def test_periodic_vertices_that_no_motion_joins_need_a_condition(periodic):
    mesh = square({"in": column(0), "out": column(4)}, periodic=periodic)
    with pytest.raises(dg.InputError, match=r"face at \(1, 0\.\d+\) periodic, but no translation"):
        blocked(mesh)
    assert blocked(mesh, {"in": dg.Periodic("out")}) == [0, 0]


def test_a_face_with_two_partners_is_refused():
    bottom = [(5 * j, j) for j in range(5)]
    with pytest.raises(dg.InputError, match="periodic with two others"):
        blocked(square(periodic=[ENDS, bottom]))


def test_sides_that_look_the_same_way_are_not_joined():
    groups, copies = {"a": column(0), "b": column(0, first=25)}, [[(25 + j, j) for j in range(5)]]
    mesh = side_by_side(SQUARE, SQUARE, [2, 0], groups, periodic=copies)
    assert blocked(mesh) == [2, 2]
    with pytest.raises(dg.InputError, match="no translation"):
        blocked(mesh, {"a": dg.Periodic("b")})


def swirl(points):
    """A state that a rotation around the z axis leaves as it is. Order two holds it exactly."""
    x, y, *z = points
    return torch.stack([x * x + y * y, x - 2 * y, y + 2 * x, *(part**2 for part in z)])


@pytest.mark.parametrize("conditions", [{}, {"before": dg.Periodic("after")}])
@pytest.mark.parametrize("dim", [2, 3])
def test_a_rotation_turns_the_vector(dim, conditions):
    sides = {"before": column(0), "after": [(5 * i, 5 * i + 5) for i in range(4)]}
    mesh = square(sides, periodic=[[(5 * j, j) for j in range(5)]])
    if dim == 3:
        mesh = dg.read_gmsh(Path(__file__).with_name("meshes") / "wedge.msh")

    def outside(points, time):
        assert points[1].abs().amax(1).min() > 0, "the periodic side y = 0 took the default"
        return swirl(points)

    space = dg.Discretisation(mesh, 2, dg.Wave(), conditions, default=dg.FarField(outside))
    x, y, *z = space.points
    exact = -torch.stack([2 + 0 * x + 2 * sum(z), 2 * x, 2 * y, *(0 * part for part in z)])
    torch.testing.assert_close(space.rate(swirl(space.points), None), exact, rtol=0, atol=1e-10)


def test_rotated_sides_inner_walls_and_a_constant_far_field_trace_as_one_graph():
    groups = {"plate": column(2, [1, 2]), "out": column(4)}
    mesh = square(groups, periodic=[[(5 * j, j) for j in range(5)]])
    space = dg.Discretisation(mesh, 1, GAS, {"plate": dg.Wall(), "out": FAR})
    state = STREAM[:, None, None] + 0.1 * torch.rand(4, *space.points.shape[1:])
    ours = torch.compile(space.rate, backend=Traced(), fullgraph=True)(state, None)
    torch.testing.assert_close(ours, space.rate(state, None), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("periodic", "joined"), [(ENDS, 8), ([(5 * j, j) for j in range(5)], 0)])
def test_the_cases_keep_the_periodic_sides_that_their_solutions_have(periodic, joined):
    mesh = square(periodic=[periodic])
    run = Run("wave", mesh, 4, World(), cfl=0.7, compile=False)
    assert (run.space.domain.across(np.flatnonzero(mesh.across < 0))[0] >= 0).sum() == joined
    list(run.advance(0.05, None))
    assert run.summary()["l2_error"] < 5e-3


@pytest.mark.parametrize(
    ("cells", "shift", "message"),
    [
        (2, [1, 0], r"coincide at \(1, "),
        (4, [1, 0], r"coincide at \(1, "),  # with hanging nodes
        (3, [1 + 1e-9, 0.3], r"coincide at \(1, "),
        (3, [1, 0.1, 0.2], r"coincide at \(1, "),
        (3, [0.9, 0.05], "overlap at"),
        (2, [0, 0], "overlap at"),
        (1, [0.4, 0.3, 0.2], "overlap at"),
    ],
)
def test_parts_that_were_never_merged(cells, shift, message):
    with pytest.raises(dg.InputError, match=message):
        side_by_side(dg.box(2, len(shift)), dg.box(cells, len(shift)), shift)


@pytest.mark.parametrize("shift", [[1.0001, 0], [1, 1], [1, 1, 0]])
def test_a_narrow_gap_and_a_shared_corner_are_no_seams(shift):
    box = dg.box(4, len(shift))
    assert side_by_side(box, box, shift).volumes.sum() == pytest.approx(2)


def test_thin_cells_far_from_the_origin_are_neither_seams_nor_folds():
    box = dg.box(6, 3)
    vertices = box.vertices ** [1, 1, 9] * [10, 10, 1] + [5e5, 4e6, 0]
    assert dg.Mesh(vertices, box.elements).volumes.sum() == pytest.approx(100)


def test_a_slit_needs_a_condition_by_name():
    groups = {"left": column(4), "right": column(0, first=25)}
    mesh = side_by_side(SQUARE, SQUARE, [1, 0], groups)
    assert blocked(mesh, {"left": dg.Wall(), "right": dg.Wall()}, default=FAR) == [1, 1]
    assert blocked(mesh, {"left": dg.Wall()}) == [2, 2]
    assert blocked(mesh, {"left": dg.Periodic("right")}, default=FAR) == [0, 0]
    for conditions in ({}, {"left": FAR}):
        with pytest.raises(dg.InputError, match=r"coincide at \(1, "):
            blocked(mesh, conditions)
    assert Run("freestream", mesh, 1, World(), cfl=0.7, compile=False).summary()["l2_error"] < 1e-14


@pytest.mark.parametrize(("dim", "vertex"), [(2, 12), (3, 62)])
def test_a_fold_is_refused_with_its_position(dim, vertex):
    box = dg.box(4, dim)
    vertices = box.vertices.copy()
    vertices[vertex, :2] += [0.3, -0.02]
    with pytest.raises(dg.InputError, match=r"folded: both elements of the face at \(0\.[5-7]"):
        dg.Mesh(vertices, box.elements)


@pytest.mark.parametrize("state", [STREAM, STREAM[:, None], STREAM[:, None, None], STREAM.tolist()])
def test_a_far_field_of_one_state(state):
    """A face has as many nodes as there are fields, so a wrong broadcast would raise no error."""
    space, gains = stream_rate(SQUARE, default=dg.FarField(lambda points, time: state))
    assert gains.abs().max() < 1e-14
    values = STREAM[:, None, None] * torch.ones_like(space.points[0])
    assert space.error(values, lambda points, time: state, 0.0) < 1e-14


@pytest.mark.parametrize("shape", [(), (3,), (4, 4), (1, 4, 4), (4, 2, 4)])
def test_a_far_field_of_another_shape_is_refused(shape):
    with pytest.raises(dg.InputError, match=r"must have the shape \[4, 16, 4\], or \[4\]"):
        stream_rate(SQUARE, default=dg.FarField(lambda points, time: torch.ones(shape)))


def test_a_gas_takes_a_constant_velocity():
    density = torch.ones(5, 2, dtype=torch.float64)  # as many nodes as the velocity has parts
    state = GAS.state(density, STREAM[1:3], density[0, 0])
    torch.testing.assert_close(state, STREAM[:, None, None] * density)
