"""Mach 0.3 round a cylinder. The exact flow keeps the stream's entropy, and has no drag."""

import itertools
import math

import pytest
import torch
from support import slow
from support.cylinder import STREAM, discretise, drag_coefficient, entropy_error, steady_state

from meshfuse import dg


@slow
@pytest.mark.parametrize("order", [2, 3, 4])
def test_the_entropy_error_falls_at_its_order(order):
    spaces = [discretise(cells, order) for cells in (8, 16)]
    coarse, fine = (entropy_error(space, steady_state(space)) for space in spaces)
    assert math.log2(coarse / fine) >= order + 0.5


@slow
def test_the_drag_vanishes_as_the_mesh_grows():
    """A far field at a finite distance makes some drag of its own, so it must recede too."""
    spaces = [discretise(cells, 4, far) for cells, far in ((8, 10), (10, 20), (12, 40))]
    drags = [abs(drag_coefficient(space, steady_state(space))) for space in spaces]
    assert drags[0] < 5e-4
    assert all(later < earlier / 4 for earlier, later in itertools.pairwise(drags))


@slow
@pytest.mark.parametrize("order", [2, 3, 4])
def test_local_steps_lead_from_the_stream_to_the_steady_state(order):
    space = discretise(8, order)
    solver = dg.Solver(space, cfl=1.0, local_steps=True)
    start = dg.State(STREAM[:, None, None].repeat(1, *space.points.shape[1:]))
    samples = itertools.islice(solver.steps(start), 99, 50_000, 100)
    end = next(state for state in samples if solver.residual(state, torch.ones(4)) < 1e-8)
    steady = steady_state(space)
    assert entropy_error(space, end.values) == pytest.approx(entropy_error(space, steady), rel=0.01)


def test_a_curved_wall_makes_little_entropy_and_drag():
    space = discretise(8, 2)
    steady = steady_state(space)
    assert entropy_error(space, steady) < 3e-4
    assert abs(drag_coefficient(space, steady)) < 2e-3
    end = next(dg.Solver(space, compile=False, local_steps=True).steps(dg.State(steady)))
    torch.testing.assert_close(end.values, steady, rtol=0, atol=1e-11)
