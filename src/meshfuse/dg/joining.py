"""A mesh as a domain: its periodic boundaries joined, and its elements divided by METIS."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial import KDTree

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.boundaries import Condition, Periodic
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.mesh import Mesh
from meshfuse.dg.topology import Division, Domain, twists
from meshfuse.distributed.partitioning import partition
from meshfuse.distributed.world import World, from_first


class JoinedMesh:
    def __init__(self, mesh: Mesh, conditions: Mapping[str, Condition]) -> None:
        self._mesh, self.dim, self.count = mesh, mesh.dim, len(mesh.elements)
        pairs = [(n, c.other) for n, c in conditions.items() if isinstance(c, Periodic)]
        names = [*conditions, *(other for _, other in pairs)]
        for name in names:
            if name not in mesh.named:
                known = ", ".join(map(repr, mesh.named)) or "none"
                raise InputError(f"the mesh has no boundary {name!r}; it has {known}")
            if names.count(name) > 1:
                raise InputError(f"the boundary {name!r} has two conditions")
        self._across, self._twists = mesh.across.copy(), np.zeros_like(mesh.across)
        self.named = dict(mesh.named)
        for pair in pairs:
            for name, other in (pair, pair[::-1]):
                self._join(name, other)
                del self.named[name]

    def _join(self, name: str, other: str) -> None:
        slots, others = self._mesh.named[name], self._mesh.named[other]
        own, theirs = self._mesh.face_corners(slots), self._mesh.face_corners(others)
        shifted = own + (theirs.mean((0, 1)) - own.mean((0, 1)))
        _, partners = KDTree(theirs.mean(1)).query(shifted.mean(1))
        turned = theirs[partners][:, twists(self.dim)]  # [faces, twists, vertices, dim]
        gaps = np.linalg.norm(turned - shifted[:, None], axis=-1).max(2)
        is_matched = gaps.min(1) < 1e-6 * np.ptp(shifted, 1).max(1)
        if not is_matched.all() or len(own) != len(theirs):
            where = place(own[is_matched.argmin()].mean(0))
            raise InputError(f"{other!r} is no translation of {name!r}: see the face at {where}")
        self._across[slots], self._twists[slots] = others[partners], gaps.argmin(1)

    def corners(self, elements: Integers) -> Doubles:
        return self._mesh.vertices[self._mesh.elements[elements]]

    def across(self, slots: Integers) -> tuple[Integers, Integers]:
        return self._across[slots], self._twists[slots]


def touching(domain: Domain) -> tuple[Integers, Integers]:
    """Each pair of elements that share a face."""
    sides = domain.dim + 1
    slots = np.arange(domain.count * sides)
    across, _ = domain.across(slots)
    return slots[across > slots] // sides, across[across > slots] // sides


def divide(domain: Domain, world: World) -> Division:
    if world.size == 1:
        return Division(np.arange(domain.count), np.zeros_like)
    owners = from_first(
        world, lambda: partition(*touching(domain), domain.count, world.size).numpy()
    )
    return Division(np.flatnonzero(owners == world.rank), owners.take)
