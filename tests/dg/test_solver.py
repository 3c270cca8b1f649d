import itertools
import math

import numpy as np
import pytest
import torch
from support import DEVICE, Traced

from meshfuse import dg
from meshfuse.dg.cases import vortex
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.running import Run
from meshfuse.distributed import World


def summary(case, mesh, order, until=None, steps=None):
    run = Run(case, mesh, order, World(), cfl=0.7, compile=False)
    for _ in run.advance(until, steps):
        pass
    return run.summary()


def crooked(cells, dim):
    """With its inner vertices moved, and all in a random order, which flips half the elements."""
    mesh, generator = dg.box(cells, dim), np.random.default_rng(0)
    is_inner = ((mesh.vertices > 0) & (mesh.vertices < 1)).all(1, keepdims=True)
    vertices = mesh.vertices + is_inner * generator.uniform(-0.2, 0.2, mesh.vertices.shape) / cells
    order = generator.permutation(len(vertices))
    return dg.Mesh(vertices[order], order.argsort()[mesh.elements])


@pytest.mark.parametrize(
    ("case", "dim", "order", "cells", "until"),
    [
        *(("wave", 2, order, 6, 0.1) for order in range(1, 6)),
        *(("vortex", 2, order, 12, 0.05) for order in (1, 2, 3)),
        ("vortex", 2, 3, 8, 0.3),
        ("wave", 3, 2, 4, 0.05),
        ("wave", 3, 4, 3, 0.02),
    ],
)
def test_convergence_and_conservation(case, dim, order, cells, until):
    coarse, fine = (summary(case, PeriodicBox([n] * dim), order, until) for n in (cells, 2 * cells))
    assert math.log2(coarse["l2_error"] / fine["l2_error"]) >= order + 0.5
    assert fine["mass_drift"] < 1e-12
    assert fine["time"] == until


def test_a_far_field_lets_the_wave_through():
    coarse, fine = (summary("wave", crooked(n, 2), 3, 0.3) for n in (4, 8))
    assert math.log2(coarse["l2_error"] / fine["l2_error"]) >= 3.5


@pytest.mark.parametrize("dim", [2, 3])
def test_a_free_stream_stays_uniform(dim):
    figures = summary("freestream", crooked(3, dim), 4, steps=5)
    assert figures["l2_error"] < 1e-11
    assert figures["volume"] == pytest.approx(1, abs=1e-14)


def test_walls_reflect_a_standing_wave_and_let_nothing_through():
    def exact(points, time):
        (x, y), phase = math.pi * points, math.sqrt(2) * math.pi * time
        flow = torch.sin(phase) / math.sqrt(2)
        return torch.stack(
            [x.cos() * y.cos() * phase.cos(), x.sin() * y.cos() * flow, x.cos() * y.sin() * flow]
        )

    space = dg.Discretisation(crooked(4, 2), 4, dg.Wave(), device=DEVICE)
    start = dg.State(exact(space.points, space.points.new_zeros(())))
    *_, end = dg.Solver(space, compile=False).steps(start, 0.5)
    assert space.error(end.values, exact, end.time) < 1e-4
    assert abs(space.integral(end.values[0] - start.values[0])) < 1e-14


@pytest.mark.parametrize(("dim", "order"), [(2, 1), (2, 5), (3, 1), (3, 4)])
def test_noise_does_not_grow_at_the_longest_step(dim, order):
    sides = {f"{axis}0": dg.Periodic(f"{axis}1") for axis in "xyz"[:dim]}
    space = dg.Discretisation(dg.box(2, dim), order, dg.Wave(), sides, device=DEVICE)
    noise = dg.State(torch.randn(dim + 1, *space.points.shape[1:]))
    *_, end = itertools.islice(dg.Solver(space, cfl=1, compile=False).steps(noise), 40)
    assert end.values.norm() < noise.values.norm()


def test_supersonic_flow_takes_the_upwind_flux():
    gas, normal = dg.Euler(), torch.tensor([[0.6], [0.8]], dtype=torch.float64)
    inside, outside = (
        gas.state(1 + noise[0], 5 * normal + noise[1:3], 1 + noise[3])
        for noise in torch.rand(2, 4, 9, dtype=torch.float64)
    )
    jump = gas.flux(inside, normal) - gas.flux(outside, normal)
    torch.testing.assert_close(gas.upwinding(inside, outside, normal), jump)
    torch.testing.assert_close(gas.upwinding(inside, outside, -normal), jump)


def uniform(density, velocity, pressure):
    values = torch.tensor([density, velocity, 0, pressure], dtype=torch.float64)
    return dg.Euler().state(values[0], values[1:3], values[3])


# The two sides of a shock that stands still in a stream of Mach 1.5.
FAST = uniform(1, 1.5 * 1.4**0.5, 1)
SLOW = uniform(5.4 / 2.9, 1.5 * 1.4**0.5 * 2.9 / 5.4, 1 + 2.8 / 2.4 * 1.25)


def test_the_entropy_fix_spares_a_shock_and_conserves():
    gas, normal = dg.Euler(), torch.tensor([1.0, 0.0], dtype=torch.float64)
    assert gas.upwinding(FAST, SLOW, normal).abs().max() < 1e-12
    damping = gas.upwinding(SLOW, FAST, normal)
    assert damping[0] > 0.1
    torch.testing.assert_close(gas.upwinding(FAST, SLOW, -normal), -damping)


def test_an_expansion_shock_opens_into_a_fan():
    mesh, time = dg.box(12, 2), 0.2
    ends = {"x0": dg.FarField(lambda *_: SLOW), "x1": dg.FarField(lambda *_: FAST)}
    space = dg.Discretisation(mesh, 1, dg.Euler(), ends)
    x = space.points[0]
    start = torch.where(x.mean(1, keepdim=True) < 0.5, SLOW[:, None, None], FAST[:, None, None])
    *_, end = dg.Solver(space, compile=False).steps(dg.State(start.expand(4, *x.shape)), time)
    # In the middle of the fan the flow is sonic, with the left state's Riemann invariant.
    sound = (1.4 * dg.Euler().pressure(SLOW) / SLOW[0]).sqrt()
    sonic = SLOW[0] * ((SLOW[1] / SLOW[0] + 5 * sound) / 6 / sound) ** 5
    assert (end.values[0][(x - 0.5).abs() < 1e-9] - sonic).abs().max() < 0.12


@pytest.mark.parametrize(
    ("case", "cfl", "is_blamed"),
    [("smooth", 3, True), ("smooth", 20, True), ("blast", 0.7, False), ("blast", 1.2, False)],
)
def test_the_cfl_number_is_blamed_only_where_shorter_steps_help(case, cfl, is_blamed):
    run = Run("vortex", PeriodicBox([4, 4]), 2, World(), cfl=cfl, compile=False)
    if case == "blast":
        run.state.values[-1, :8] *= 1000
    with pytest.raises(dg.SolutionError, match="in element") as error:
        list(run.advance(None, 200))
    assert ("CFL" in str(error.value)) == is_blamed
    assert ("shock" in str(error.value)) != is_blamed


def test_an_unstable_wave_ends_long_before_it_overflows():
    run = Run("wave", PeriodicBox([4, 4]), 2, World(), cfl=3, compile=False)
    with pytest.raises(dg.SolutionError, match=r"growing .* in element .* CFL number 3"):
        list(run.advance(None, 20))
    assert run.state.values.abs().max() < 12


def test_a_wave_that_a_far_field_feeds_may_grow_with_long_steps():
    inflow = dg.FarField(lambda points, time: time * torch.tensor([1.0, 1.0, 0.0]))
    space = dg.Discretisation(dg.box(3, 2), 2, dg.Wave(), {"x0": inflow})
    start = dg.State(torch.zeros(3, *space.points.shape[1:]))
    *_, end = dg.Solver(space, cfl=1.1, compile=False).steps(start, 0.5)
    assert space.integral(end.values[0]) == pytest.approx(0.5**2 / 2, rel=0.01)


def test_a_negative_density_is_unsound_even_with_a_negative_pressure():
    run = Run("freestream", PeriodicBox([2, 2]), 1, World(), cfl=9, compile=False)
    run.state.values[:, 5] *= -1
    with pytest.raises(dg.SolutionError, match=r"element 5 .* the state that the solver was given"):
        next(run.advance(1.0, None))


def test_the_boundaries_are_batched():
    mesh = dg.box(3, 3)
    gas, exact = vortex(mesh)
    # The two walls share their calls, and so do the two sides that take the default.
    sides = {"z0": dg.Wall(), "z1": dg.Wall(), "x1": dg.Outlet(1.0), "x0": dg.Outlet(1.1)}
    space = dg.Discretisation(mesh, 2, gas, sides, default=dg.FarField(exact), device=DEVICE)
    time, backend = space.points.new_full((), 0.1), Traced()
    state = exact(space.points, time)
    ours = torch.compile(space.rate, backend=backend, fullgraph=True)(state, time)
    torch.testing.assert_close(ours, space.rate(state, time), rtol=1e-12, atol=1e-12)
    assert "5 subgraphs" in str(backend.report)
    assert "merged 5 scatters" in str(backend.report)


@pytest.mark.parametrize("damage", [torch.nan, torch.inf, -1.0])
def test_an_unsound_state_is_located(damage):
    run = Run("vortex", PeriodicBox([2, 2]), 1, World(), cfl=0.7, compile=False)
    run.state.values[-1, 5, 1] = damage
    with pytest.raises(dg.SolutionError, match=r"in element 5 at \(0\.\d+, 0\.\d+\)"):
        next(run.advance(1.0, None))


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"top": dg.Wall()}, "no boundary 'top'; it has 'x0'"),
        ({"x0": dg.Periodic("x1"), "x1": dg.Wall()}, "'x1' has two conditions"),
        ({"x0": dg.Periodic("y0")}, "'y0' is no translation of 'x0'"),
    ],
)
def test_conditions_that_do_not_fit(conditions, message):
    with pytest.raises(dg.InputError, match=message):
        dg.Discretisation(dg.box(2, 2), 1, dg.Wave(), conditions)


@pytest.mark.parametrize(("dim", "order"), [(2, 3), (3, 2), (3, 5)])
def test_periodic_sides_meet_however_their_vertices_are_numbered(dim, order):
    box, lattice = dg.box(2, dim), PeriodicBox([2] * dim)
    assert box.fingerprint == lattice.fingerprint
    new = np.random.default_rng(0).permutation(len(box.vertices))
    faces = {name: new[box._faces()[slots]] for name, slots in box.named.items()}
    shuffled = dg.Mesh(box.vertices[new.argsort()], new[box.elements], faces)
    sides = {f"{axis}0": dg.Periodic(f"{axis}1") for axis in "xyz"[:dim]}
    moments = []
    for mesh, conditions in ((lattice, {}), (box, sides), (shuffled, sides)):
        space = dg.Discretisation(mesh, order, dg.Wave(), conditions)
        state = torch.cat([space.points.prod(0, keepdim=True), space.points.cos()])  # with jumps
        moments.append(space.integral(space.rate(state, None) * state))
    torch.testing.assert_close(moments[1:], moments[:1] * 2, rtol=1e-11, atol=1e-12)
