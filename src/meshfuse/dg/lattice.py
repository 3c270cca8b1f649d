"""A periodic box by formulas, so that no rank builds more of it than its own piece.

It is numbered as `mesh.box` is. A cell has a simplex for each order of the axes, whose vertices lie
on the path that takes one step along each in turn.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.mesh import require_box
from meshfuse.dg.topology import Division

_HASHED_AT_ONCE = 1 << 20


def blocks_along_axes(ranks: int, cells: Sequence[int]) -> list[int]:
    """How many ranks lie along each axis, for blocks that are nearly cubes."""
    counts, rest = [1] * len(cells), ranks
    while rest > 1:
        factor = max(f for f in range(2, rest + 1) if rest % f == 0 and _is_prime(f))
        counts[max(range(len(cells)), key=lambda axis: cells[axis] / counts[axis])] *= factor
        rest //= factor
    return counts


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))


class PeriodicBox:
    """With this many `cells` along each axis. The first axis has length one."""

    def __init__(self, cells: Sequence[int]) -> None:
        require_box(min(cells), len(cells))
        self.cells, self.dim = tuple(cells), len(cells)
        self.named: dict[str, Integers] = {}
        self.rotations: list[tuple[Integers, Doubles]] = []
        orders = list(itertools.permutations(range(self.dim)))
        self.count, self._kinds = len(orders) * math.prod(cells), len(orders)
        unit, last = np.eye(self.dim, dtype=np.int64), self.dim
        self._paths = np.array([[0 * unit[0], *unit[list(order)].cumsum(0)] for order in orders])

        def neighbour(order: tuple[int, ...], face: int) -> list[int]:
            """Its kind of simplex, its face, and the step to its cell."""
            if face == 0:
                return [orders.index((*order[1:], order[0])), last, *unit[order[0]]]
            if face == last:
                return [orders.index((order[-1], *order[:-1])), 0, *-unit[order[-1]]]
            swapped = (*order[: face - 1], order[face], order[face - 1], *order[face + 1 :])
            return [orders.index(swapped), face, *(0 * unit[0])]

        self._links = np.array([neighbour(o, face) for o in orders for face in range(last + 1)])

    @property
    def bounds(self) -> tuple[list[float], list[float]]:
        return [0.0] * self.dim, [count / self.cells[0] for count in self.cells]

    def _lattice_points(self, elements: Integers) -> Any:
        cell, kind = np.divmod(elements, self._kinds)
        return np.stack(np.unravel_index(cell, self.cells), -1)[:, None] + self._paths[kind]

    def corners(self, elements: Integers) -> Doubles:
        corners: Doubles = self._lattice_points(elements) / self.cells[0]
        return corners

    def across(self, slots: Integers) -> tuple[Integers, Integers]:
        cell, link = np.divmod(slots, len(self._links))
        kind, face, *steps = self._links[link].T
        moved = np.add(np.unravel_index(cell, self.cells), steps)
        elements = np.ravel_multi_index(tuple(moved), self.cells, "wrap") * self._kinds + kind
        return elements * (self.dim + 1) + face, np.zeros_like(slots)

    @functools.cached_property
    def fingerprint(self) -> str:
        """That of the same box as a `Mesh`."""
        digest, shape = hashlib.sha256(), [count + 1 for count in self.cells]

        def runs(count: int) -> Any:
            starts = range(0, count, _HASHED_AT_ONCE)
            return (np.arange(start, min(start + _HASHED_AT_ONCE, count)) for start in starts)

        for vertices in runs(math.prod(shape)):
            points = np.stack(np.unravel_index(vertices, shape), -1) / self.cells[0]
            digest.update(points.astype("<f8").tobytes())
        for elements in runs(self.count):
            numbers = np.ravel_multi_index(tuple(self._lattice_points(elements).T), shape).T
            digest.update(numbers.astype("<i8").tobytes())
        return digest.hexdigest()

    def divide(self, rank: int, ranks: int) -> Division:
        """Equal runs of the elements, taken pillar by pillar along the first axis. They are blocks
        where the numbers divide."""
        counts = blocks_along_axes(ranks, self.cells)[1:]
        length, *section = self.cells
        # Of each cell in a cross-section: its pillar, which has an area, and its place in that.
        along = zip(np.indices(section), counts, section, strict=True)
        pillar = np.ravel_multi_index([at * n // size for at, n, size in along], counts).ravel()
        by_pillar = np.argsort(pillar, kind="stable")
        areas = np.bincount(pillar)
        firsts = areas.cumsum() - areas
        place = np.argsort(by_pillar) - firsts[pillar]

        def owner(elements: Integers) -> Any:
            cell, kind = np.divmod(elements, self._kinds)
            depth, spot = np.divmod(cell, len(pillar))
            turn = firsts[pillar[spot]] * length + depth * areas[pillar[spot]] + place[spot]
            return (turn * self._kinds + kind) * ranks // self.count

        start, stop = (-(-at * self.count // ranks) for at in (rank, rank + 1))
        turn, kind = np.divmod(np.arange(start, stop), self._kinds)
        own = pillar[by_pillar[turn // length]]
        depth, within = np.divmod(turn - firsts[own] * length, areas[own])
        cells = depth * len(pillar) + by_pillar[firsts[own] + within]
        return Division(np.sort(cells * self._kinds + kind), owner)
