"""The solution at given points."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from meshfuse.arrays import Doubles
from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.geometry import barycentric_gradients
from meshfuse.dg.mesh import Mesh
from meshfuse.dg.reference import interpolation

# A point may lie this far outside, as a share of the element's height: a point of a round wall is
# never exactly on the mesh's polynomial one.
_MARGIN = 1e-2


def _locate(mesh: Mesh, points: Mapping[str, Sequence[float]]) -> list[tuple[int, Doubles]]:
    """For each point, the element that it lies deepest in, and its barycentric coordinates."""
    corners, curves, found = mesh.corners(), mesh.curves, []
    margins = _MARGIN * np.ptp(corners, 1).max(1, keepdims=True)
    if curves is not None:
        margins[curves.elements] += 2 * np.abs(curves.bends).max(1).max(1, keepdims=True)
    lows, highs = corners.min(1) - margins, corners.max(1) + margins
    for name, given in points.items():
        point = np.array(given, np.float64)
        near = np.flatnonzero(((lows <= point) & (point <= highs)).all(1))
        offsets = point - corners[near].mean(1)
        coordinates = np.einsum("vde,ed->ev", barycentric_gradients(corners[near]), offsets)
        coordinates += 1 / (mesh.dim + 1)
        if curves is not None:
            own = curves.among(near)
            for number, at in enumerate(own.elements):
                coordinates[at] = own.coordinates_of(point, number)
        depths = coordinates.min(1)
        if not (depths >= -_MARGIN).any():
            raise InputError(
                f"the probe {name!r} at {place(point)} lies outside {mesh.name}; move it into the "
                "flow"
            )
        # Rounded, so that a point on a face takes the first of its elements on any machine.
        best = depths.round(9).argmax()
        found.append((int(near[best]), coordinates[best]))
    return found


class Probes:
    """Points by their names. All ranks call, and all get the values at every point."""

    def __init__(self, space: Discretisation, points: Mapping[str, Sequence[float]]) -> None:
        if not isinstance(space.mesh, Mesh):
            raise InputError("probes need a `Mesh`")
        for name, point in points.items():
            if len(point) != space.mesh.dim:
                raise InputError(f"the probe {name!r} must have {space.mesh.dim} coordinates")
        self.names, self._world = list(points), space.world
        found = _locate(space.mesh, points) if points else []
        elements = np.array([element for element, _ in found], np.int64)
        own = np.flatnonzero(np.isin(elements, space.elements))
        weights = np.zeros((len(own), space.points.shape[2]))
        for row, at in enumerate(own):
            weights[row] = interpolation(space.order, found[at][1][None])[:, 0]
        self._own, self._elements, self._weights = (
            torch.tensor(array, device=space.device)
            for array in (own, np.searchsorted(space.elements, elements[own]), weights)
        )

    def __call__(self, values: Tensor) -> Tensor:
        """[fields, probes]"""
        result = values.new_zeros(len(values), len(self.names))
        result[:, self._own] = (values[:, self._elements] * self._weights).sum(2)
        return self._world.sum(result)
