"""From the boundaries of a case file to the conditions on its mesh. Nothing is assumed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from meshfuse.dg.boundaries import Condition, FarField, Outlet, Periodic, Wall
from meshfuse.dg.casefile import Boundary, CaseFile, Stream
from meshfuse.dg.equations import Euler
from meshfuse.dg.errors import InputError
from meshfuse.dg.mesh import Mesh
from meshfuse.dg.periodic import by_vertices
from meshfuse.settings_files import nearest


@dataclass(frozen=True, eq=False)
class Uniform:
    """One state [fields] everywhere and always, as a `Field`."""

    state: Tensor

    def __call__(self, points: Tensor, time: Tensor) -> Tensor:
        return self.state

    def __eq__(self, other: object) -> bool:
        """By value, since two groups may share a face if their conditions are equal."""
        return isinstance(other, Uniform) and self.state.equal(other.state)

    def __hash__(self) -> int:
        return hash(tuple(self.state.tolist()))


def uniform(stream: Stream, gas: Euler, device: torch.device) -> Uniform:
    parts = stream.density, stream.velocity, stream.pressure
    return Uniform(gas.state(*(torch.tensor(p, dtype=torch.float64, device=device) for p in parts)))


def _check_vectors(case: CaseFile, mesh: Mesh) -> None:
    vectors = {
        "stream.velocity": case.stream.velocity,
        **{f"boundaries.{name}.velocity": own.velocity for name, own in case.boundaries.items()},
        **{f"probes.{name}": point for name, point in case.probes.items()},
    }
    for key, vector in vectors.items():
        if vector is not None and len(vector) != mesh.dim:
            raise InputError(
                f"{key} has {len(vector)} components, and {mesh.name} has {mesh.dim} dimensions; "
                f"give {mesh.dim}"
            )


def _check_names(boundaries: dict[str, Boundary], mesh: Mesh) -> None:
    """Each name must be the mesh's, and each face that could bound the flow must be named.

    A group needs no entry if other groups cover its faces.
    """
    partners = [own.partner for own in boundaries.values() if own.partner is not None]
    is_named = np.zeros(len(mesh.across), bool)
    for name in (*boundaries, *partners):
        if name not in mesh.named:
            hint = nearest(name, mesh.named, "boundaries")
            if name in CaseFile.model_fields:
                hint = "as a setting, it must stand above the first [table]"
            raise InputError(f"{mesh.name} has no boundary {name!r}; {hint}")
        slots = mesh.named[name]
        if name not in boundaries or boundaries[name].type != "interior":
            is_named[slots] = True
        elif len(outer := slots[mesh.across[slots] < 0]):
            raise InputError(
                f'{name!r} cannot be "interior": its face at {mesh.position(outer)} bounds '
                f"{mesh.name}; give it a condition"
            )
    left = [n for n, own in mesh.named.items() if n not in boundaries and not is_named[own].all()]
    if left:
        raise InputError(
            f"[boundaries] lacks {', '.join(map(repr, left))} of {mesh.name}; give each a type, "
            'such as "wall" or "farfield", or "interior" for inner faces that the flow passes'
        )
    for pairing in by_vertices(mesh)[0]:  # the mesh joins these, unless either side is named
        is_free = ~(is_named[pairing.slots] | is_named[pairing.others])
        is_named[pairing.slots[is_free]] = is_named[pairing.others[is_free]] = True
    if len(bare := np.flatnonzero((mesh.across < 0) & ~is_named)):
        raise InputError(
            f"{len(bare):,} outer faces of {mesh.name}, such as that at {mesh.position(bare)}, are "
            "in no group, so they can have no condition; put them in a physical group in Gmsh, "
            "and name that in [boundaries]"
        )


def conditions_of(case: CaseFile, mesh: Mesh, device: torch.device) -> dict[str, Condition]:
    _check_vectors(case, mesh)
    _check_names(case.boundaries, mesh)
    conditions: dict[str, Condition] = {}
    for name, boundary in case.boundaries.items():
        own = case.stream.model_copy(update=boundary.model_dump(exclude_none=True))
        if boundary.type == "wall":
            conditions[name] = Wall()
        elif boundary.type == "farfield":
            conditions[name] = FarField(uniform(own, Euler(case.gas.gamma), device))
        elif boundary.type == "outlet":
            conditions[name] = Outlet(own.pressure)
        elif boundary.partner is not None and conditions.get(boundary.partner) != Periodic(name):
            conditions[name] = Periodic(boundary.partner)  # once, if the two name each other
    return conditions
