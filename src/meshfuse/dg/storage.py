"""Files: VTU for ParaView, and restarts. Both are written atomically.

They hold the whole mesh in its own order, whatever the ranks. All ranks call, and rank 0 writes.
"""

import os
from typing import Any

import meshio
import numpy as np
import torch
from torch import Tensor

from meshfuse.archives import read_arrays, write_archive
from meshfuse.dg.discretisation import MAX_NODES, Discretisation
from meshfuse.dg.errors import InputError
from meshfuse.dg.reference import reference
from meshfuse.dg.solver import State
from meshfuse.distributed.world import gather
from meshfuse.files import PathLike, drafted

RESTART_VERSION = 1


def require_storable(space: Discretisation) -> None:
    if (count := space.domain.count * space.points.shape[2]) > MAX_NODES:
        raise InputError(f"{count:,} nodes are more than the limit of {MAX_NODES:,} for a file")


def _whole(space: Discretisation, values: Tensor) -> Any:
    """On rank 0, the array [..., elements, nodes] of all ranks."""
    require_storable(space)
    if space.world.size == 1:
        return values.detach().cpu().numpy()
    elements, parts = (gather(space.world, t) for t in (torch.from_numpy(space.elements), values))
    return torch.cat(parts, 1)[:, torch.cat(elements).argsort()].numpy() if parts else None


def write_vtu(path: PathLike, space: Discretisation, state: State) -> None:
    """Each element is cut into small ones between its nodes, so jumps between elements show."""
    points, values = _whole(space, space.points), _whole(space, state.values)
    if space.world.rank:
        return
    dim, elements, nodes = points.shape
    points = np.pad(points.reshape(dim, -1).T, ((0, 0), (0, 3 - dim)))
    cells = np.arange(elements)[:, None, None] * nodes + reference(dim, space.order).cells
    cells = cells.reshape(-1, dim + 1)
    is_flipped = np.linalg.det((points[cells[:, 1:]] - points[cells[:, :1]])[..., :dim]) < 0
    cells[is_flipped, :2] = cells[is_flipped, 1::-1]
    names, values = space.equation.names(dim), values.reshape(len(values), -1)
    fields = {
        name: row
        for at, (name, row) in enumerate(zip(names, values, strict=True))
        if not 0 < at <= dim
    }
    fields[names[1].removesuffix("_x")] = np.pad(values[1 : 1 + dim].T, ((0, 0), (0, 3 - dim)))
    mesh = meshio.Mesh(points, [("triangle" if dim == 2 else "tetra", cells)], fields)
    with drafted(path) as draft:
        meshio.vtu.write(draft, mesh)


def _identity(space: Discretisation, label: str) -> dict[str, Any]:
    fields = ",".join(space.equation.names(space.mesh.dim))
    return {"mesh": space.mesh.fingerprint, "order": space.order, "fields": fields, "label": label}


def write_restart(path: PathLike, space: Discretisation, state: State, *, label: str = "") -> None:
    """`label` names the problem, so that another on the same mesh cannot take the file."""
    values = _whole(space, state.values)
    if space.world.rank:
        return
    content = {"values": values, "time": state.time, "step": state.step}
    write_archive(path, {"version": RESTART_VERSION, **content, **_identity(space, label)})


def read_restart(path: PathLike, space: Discretisation, *, label: str = "") -> State:
    """The state that was saved for the same mesh, order, fields and label."""
    require_storable(space)
    name, archive = repr(os.fspath(path)), read_arrays(path, InputError)
    try:
        if (version := int(archive["version"])) > RESTART_VERSION:
            raise InputError(f"{name} has version {version}, which needs a newer meshfuse")
        for key, value in _identity(space, label).items():
            if archive[key].item() != value:
                raise InputError(f"{name} does not fit this run: the {key} entry differs")
        values = torch.from_numpy(archive["values"].take(space.elements, 1)).to(space.points)
        return State(values, float(archive["time"]), int(archive["step"]))
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"{name} is no whole restart file: {error}") from error
