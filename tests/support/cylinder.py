"""Mach 0.3 round a cylinder of diameter one, on meshes of any fineness."""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu

from meshfuse import dg
from meshfuse.dg.joining import touching
from meshfuse.dg.mesh import mapped

GAS, SPEED = dg.Euler(), 0.3 * math.sqrt(1.4)
STREAM = torch.tensor([1.0, SPEED, 0.0, 1 / 0.4 + SPEED**2 / 2], dtype=torch.float64)


def upper_half(cells, order, far):
    """A grid of `cells` rings by `cells` sectors. x0 is the wall, and x1 at radius `far`."""

    def polar(points):
        radius, angle = 0.5 * (2 * far) ** points[:, 0], np.pi * points[:, 1]
        return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])

    return mapped(dg.box(cells, 2), order, polar)


def discretise(cells, order, far=10):
    conditions = {"x1": dg.FarField(lambda points, time: STREAM)}
    return dg.Discretisation(upper_half(cells, order + 1, far), order, GAS, conditions)


def potential_flow(points):
    """The incompressible flow, at the stream's entropy and enthalpy: a first guess."""
    conjugate = SPEED * (1 - 0.25 / torch.complex(*points) ** 2)
    temperature = 1 + (SPEED**2 - conjugate.abs() ** 2) / 7
    velocity = torch.stack([conjugate.real, -conjugate.imag])
    return GAS.state(temperature**2.5, velocity, temperature**3.5)


def _jacobian(space, rate, values):
    """By differences, for values [elements, unknowns]. Elements far apart are nudged together."""
    count, size = values.shape
    pairs = touching(space.domain)
    near = sparse.coo_array((np.ones(len(pairs[0])), pairs), (count, count))
    near = (near + near.T + sparse.identity(count)).tocsr()
    reach, colours = (near @ near).tolil().rows, np.full(count, -1)
    for element in range(count):
        colours[element] = min(set(range(count)) - set(colours[reach[element]]))
    rows, base = near.tocoo().row, rate(values)
    blocks = np.empty((near.nnz, size, size))
    for colour, unknown in np.ndindex(colours.max() + 1, size):
        nudged, own = values.copy(), colours[near.indices] == colour
        nudged[colours == colour, unknown] += 1e-8
        blocks[own, :, unknown] = (rate(nudged) - base)[rows[own]] / 1e-8
    return sparse.bsr_array((blocks, near.indices, near.indptr)).tocsc()


def steady_state(space):
    """Where the solver's own rate vanishes, by implicit steps that grow into Newton's method.

    The solver's explicit steps get there too, but take minutes on the finer meshes.
    """

    def as_state(rows):
        return torch.from_numpy(rows).unflatten(1, (4, -1)).transpose(0, 1).contiguous()

    def as_rows(state):
        return state.transpose(0, 1).flatten(1).numpy()

    def rate(rows):
        return as_rows(space.rate(as_state(rows), None))

    values = as_rows(potential_flow(space.points))
    sizes = space.inradii.repeat_interleave(values.shape[1]).numpy()
    own, cfl = rate(values).ravel(), 100.0
    for _ in range(30):
        matrix = sparse.diags(1 / (cfl * sizes)) - _jacobian(space, rate, values)
        matrix.eliminate_zeros()
        factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
        # The factors serve for as long as they help. If they do not at all, the step was too long.
        for taken in range(20):  # noqa: B007
            trial = values + factors.solve(own).reshape(values.shape)
            if not np.linalg.norm(sizes * (new := rate(trial).ravel())) < np.linalg.norm(
                sizes * own
            ):
                break
            values, own = trial, new
            if np.abs(sizes * own).max() < 1e-12:
                return as_state(values)
        cfl *= 30 if taken else 0.1
    raise AssertionError(f"no steady state: the residual is {np.abs(sizes * own).max()}")


def entropy_error(space, values):
    return space.norm(values, lambda state, _: GAS.pressure(state) / state[0] ** GAS.gamma - 1)


def drag_coefficient(space, values):
    return float(2 * space.force(values, "x0", 1.0)[0] / (SPEED**2 / 2))
