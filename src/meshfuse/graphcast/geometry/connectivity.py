"""Which grid points and mesh nodes are joined. Edges are [2, edges]: senders, then receivers.

Where a point is equally near two faces, the rounding of DeepMind's implementation decides, and the
choice changes the forecast there. `ties.json` records its choices (release 0.2, with trimesh 5.2)
for the published grids and two test grids.
"""

import json
from importlib import resources
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from meshfuse.arrays import Doubles, Integers
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.geometry.mesh import Mesh

MAX_EDGES = 100_000_000
_CANDIDATES = 8  # faces, by the distance of their centroids
_CLOSE = 1e-8  # squared distances that differ by less are decided by angle
_BLOCK = 4096  # points at a time, so that the temporaries stay in the cache


def grid_to_mesh(grid: Grid, mesh: Mesh, radius: float) -> Integers:
    """Every pair within `radius` longest edges, ordered by grid point and then by mesh node."""
    points = grid.points().positions()
    reach = float(mesh.longest_edge() * np.float32(radius))
    expected = len(points) * len(mesh.vertices) * min(reach**2 / 4, 1)
    if expected > MAX_EDGES:
        raise InputError(
            f"radius {radius:g} would join the grid to the mesh by about {expected:,.0f} edges, "
            f"past the limit of {MAX_EDGES:,}"
        )
    pairs = KDTree(points).sparse_distance_matrix(
        KDTree(mesh.vertices), reach, output_type="ndarray"
    )
    if not len(pairs):
        raise InputError(f"radius {radius:g} is too small: no grid point is that near a mesh node")
    edges = np.stack([pairs["i"], pairs["j"]]).astype(np.int64)
    return edges[:, np.lexsort(edges[::-1])]


def _dot(a: Doubles, b: Doubles) -> Doubles:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


class _Triangles:
    """Flat faces. Arrays are [side, xyz, face], without the axes that they do not have."""

    def __init__(self, mesh: Mesh) -> None:
        self.starts = np.ascontiguousarray(mesh.vertices[mesh.faces].transpose(1, 2, 0), np.float64)
        self.sides: Any = np.roll(self.starts, -1, axis=0) - self.starts
        normals: Any = np.cross(self.sides[0], self.sides[1], axis=0)
        self.normals = normals / np.linalg.norm(normals, axis=0)
        self.inwards: Any = np.cross(self.normals[None], self.sides, axis=1)

    def measure(self, points: Doubles, faces: Integers) -> tuple[Doubles, Doubles]:
        """The squared distance of points [3, n, 1] from faces [n, k], and their height above."""
        to_sides: list[Any] = []
        inside = np.ones(faces.shape, bool)
        for start, side, inward in zip(self.starts, self.sides, self.inwards, strict=True):
            offset, along = points - start.take(faces, 1), side.take(faces, 1)
            inside &= _dot(offset, inward.take(faces, 1)) >= 0
            across = offset - along * np.clip(_dot(offset, along) / _dot(along, along), 0, 1)
            to_sides.append(_dot(across, across))
        height = _dot(offset, self.normals.take(faces, 1))
        return np.where(inside, height**2, np.min(to_sides, axis=0)), height

    def nearest(self, points: Doubles, candidates: Integers) -> Integers:
        measured = self.measure(points.T[..., None], candidates)
        best = np.argsort(measured[0], axis=1, kind="stable")[:, :2]
        faces, squared, height = (
            np.take_along_axis(values, best, 1).T for values in (candidates, *measured)
        )
        is_close = (squared[1] - squared[0] < _CLOSE) & (squared[0] > _CLOSE)
        cosine = height / np.sqrt(np.maximum(squared, _CLOSE))  # between normal and point
        return np.where(is_close & (cosine[1] > cosine[0]), faces[1], faces[0])


def _recorded_ties(grid: Grid, level: int) -> tuple[list[int], list[int]]:
    table = json.loads(resources.files(__package__).joinpath("ties.json").read_bytes())
    ties = table.get(f"res{grid.resolution:g}_mesh{level}")
    if ties is None or not grid.matches(Grid.regular(grid.resolution)):
        return [], []
    return ties["grid_index"], ties["face"]


def mesh_to_grid(grid: Grid, mesh: Mesh) -> Integers:
    """Grid point n receives edges 3n to 3n + 2, from the corners of the nearest face."""
    points = grid.points().positions().astype(np.float64)
    triangles = _Triangles(mesh)
    _, candidates = KDTree(triangles.starts.mean(axis=0).T).query(points, _CANDIDATES, workers=-1)
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(points), _BLOCK))
    faces = np.concatenate([triangles.nearest(points[at], candidates[at]) for at in blocks])
    tied, chosen = _recorded_ties(grid, len(mesh.levels) - 1)
    faces[tied] = chosen
    return np.stack([mesh.faces[faces].ravel(), np.arange(len(points)).repeat(3)])
