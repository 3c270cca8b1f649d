"""A mesh as a domain: each face given its condition, and the elements divided by METIS."""

from collections.abc import Mapping

import numpy as np

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg import periodic
from meshfuse.dg.boundaries import Condition, Periodic
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.geometry import locate, point_within
from meshfuse.dg.mesh import Mesh
from meshfuse.dg.periodic import Pairing
from meshfuse.dg.topology import Division, Domain
from meshfuse.distributed.partitioning import partition
from meshfuse.distributed.world import World, from_first


def _faces_of(mesh: Mesh, name: str) -> Integers:
    """The faces of a group that a condition names, which must reach all that are in the flow."""
    if name not in mesh.named:
        known = ", ".join(repr(group) for group, slots in mesh.named.items() if len(slots))
        raise InputError(f"{mesh.name} has no boundary {name!r}; it has {known or 'none'}")
    # A group may also bound a region that was not saved. Those faces lie outside, and do no harm.
    if len(strays := mesh.vertices[mesh.strays[name]]):
        strays = strays[np.isfinite(strays).all((1, 2))]
        if len(inside := locate(point_within(strays), mesh.corners())[0]):
            raise InputError(
                f"in {mesh.name}, the face of {name!r} at {place(strays[inside[0]].mean(0))} is no "
                "face of an element; embed it in the region, as `BooleanFragments` does in Gmsh"
            )
    if not len(mesh.named[name]):
        raise InputError(
            f"in {mesh.name}, the boundary {name!r} has no faces of the elements. Gmsh empties all "
            "groups if it writes format 2.2 with `Mesh.SaveAll`: use format 4.1, or leave that off"
        )
    return mesh.named[name]


class JoinedMesh:
    """A mesh with its periodic sides joined, and cut open where inner faces have a condition.

    `named` gives each face of the resulting boundary to one group at most.
    """

    def __init__(self, mesh: Mesh, conditions: Mapping[str, Condition], default: Condition) -> None:
        self._mesh, self.dim, self.count = mesh, mesh.dim, len(mesh.elements)
        self._across, self._twists = mesh.across.copy(), np.zeros_like(mesh.across)
        self.rotations: list[tuple[Integers, Doubles]] = []
        pairs = [(n, c.other) for n, c in conditions.items() if isinstance(c, Periodic)]
        claims = [*conditions.items(), *((other, Periodic(name)) for name, other in pairs)]
        owners = self._claim(claims)
        is_claimed = owners >= 0
        self._across[is_claimed] = -1

        pairings, misfits = periodic.by_vertices(mesh)
        for name, other in pairs:
            for pairing in self._pair(name, other, pairings):
                self._join(pairing)
        for pairing in pairings:
            is_free = ~(is_claimed[pairing.slots] | is_claimed[pairing.others])
            self._join(pairing.only(np.flatnonzero(is_free)))
        if len(misfits := misfits[~is_claimed[misfits] & (self._across[misfits] < 0)]):
            raise InputError(
                f"{mesh.name} makes the face at {mesh.position(misfits)} periodic, but no "
                "translation or rotation joins it to another outer face; give Gmsh's `Periodic` "
                "its `Translate` or `Rotate`, or give those sides a condition"
            )

        # Faces that coincide are meant to if both are joined or have a condition. One condition is
        # enough where the default gives the other face the same.
        is_settled = (is_claimed | (self._across >= 0))[mesh.seams].all(1)
        like_default = [at for at, (_, condition) in enumerate(claims) if condition == default]
        mesh.refuse_seams(
            mesh.seams[~is_settled & ~np.isin(owners[mesh.seams], like_default).any(1)]
        )

        numbers = {name: at for at, (name, _) in enumerate(claims)}
        is_left, self.named = self._across < 0, {}
        for name, slots in mesh.named.items():
            if len(own := slots[is_left[slots] & (owners[slots] == numbers.get(name, -1))]):
                self.named[name], is_left[own] = own, False

    def _claim(self, claims: list[tuple[str, Condition]]) -> Integers:
        """For each face, the number of a claim that names it, or -1. All that do must agree."""
        mesh, names = self._mesh, [name for name, _ in claims]
        owners = np.full(len(mesh.across), -1)
        for at, (name, condition) in enumerate(claims):
            slots = _faces_of(mesh, name)
            if names.count(name) > 1:
                raise InputError(f"the boundary {name!r} has two conditions")
            for earlier in np.setdiff1d(owners[slots], [-1]).tolist():
                if claims[earlier][1] != condition:
                    where = mesh.position(slots[owners[slots] == earlier])
                    raise InputError(
                        f"in {mesh.name}, the face at {where} has two conditions, from "
                        f"{names[earlier]!r} and {name!r}; give both the same one, or take the "
                        "face out of one group"
                    )
            owners[slots[owners[slots] < 0]] = at
        return owners

    def _pair(self, name: str, other: str, pairings: list[Pairing]) -> list[Pairing]:
        """Two named sides are joined by a translation, or else as the mesh itself pairs them."""
        mesh = self._mesh
        slots, others = mesh.named[name], mesh.named[other]
        both = np.concatenate([slots, others])
        if len(inner := both[mesh.across[both] >= 0]):
            raise InputError(
                f"{name!r} and {other!r} cannot be periodic: the face at {mesh.position(inner)} "
                f"lies inside {mesh.name}; take it out of the group"
            )
        translation, misfits = periodic.by_translation(mesh, slots, others)
        if not len(misfits):
            return [translation]
        parts = [
            side.only(np.flatnonzero(np.isin(side.slots, slots) & np.isin(side.others, others)))
            for pairing in pairings
            for side in (pairing, pairing.reversed())
        ]
        if parts and np.isin(both, np.hstack([np.stack(p[:2]) for p in parts])).all():
            return parts
        raise InputError(
            f"{other!r} is no translation of {name!r}: see the face at {mesh.position(misfits)} in "
            f"{mesh.name}; mesh both sides alike, as `Periodic` does in Gmsh"
        )

    def _join(self, pairing: Pairing) -> None:
        if len(unlike := periodic.unlike_curves(self._mesh, pairing)):
            raise InputError(
                f"in {self._mesh.name}, the periodic face at {self._mesh.position(unlike)} is "
                "curved otherwise than its partner; mesh both sides alike, as `Periodic` does in "
                "Gmsh"
            )
        for side in (pairing, pairing.reversed()):
            before = self._across[side.slots]
            if len(taken := side.slots[(before >= 0) & (before != side.others)]):
                raise InputError(
                    f"{self._mesh.name} makes the face at {self._mesh.position(taken)} periodic "
                    "with two others; give the sides a condition that says which is meant"
                )
            self._across[side.slots], self._twists[side.slots] = side.others, side.twists
            if side.rotation is not None:
                self.rotations.append((side.slots, side.rotation))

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
