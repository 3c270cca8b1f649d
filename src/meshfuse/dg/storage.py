"""Files: VTU frames and their index for ParaView, and restarts. All are written atomically.

They hold the whole mesh in its own order, whatever the ranks. All ranks call, and rank 0 writes.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import meshio
import numpy as np
import torch
from torch import Tensor

from meshfuse.archives import Arrays, read_arrays, write_archive
from meshfuse.dg.discretisation import MAX_NODES, Discretisation
from meshfuse.dg.equations import Euler
from meshfuse.dg.errors import InputError
from meshfuse.dg.reference import MAX_ORDER, interpolation, reference
from meshfuse.dg.shapes import shape_orders
from meshfuse.dg.solver import State
from meshfuse.distributed.world import gather
from meshfuse.files import PathLike, drafted

RESTART_VERSION = 2
_STAMP = b"<!-- meshfuse problem "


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


def write_vtu(path: PathLike, space: Discretisation, state: State, *, label: str = "") -> None:
    """Each element is cut into small ones between its nodes, so jumps between elements show.

    A comment at the end identifies the problem, which `label` names as it does for a restart file.
    """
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
    if isinstance(gas := space.equation, Euler):
        rows = torch.from_numpy(values)
        fields["velocity"] = fields["momentum"] / values[0, :, None]
        fields["pressure"], fields["mach"] = gas.pressure(rows).numpy(), gas.mach(rows).numpy()
    mesh = meshio.Mesh(points, [("triangle" if dim == 2 else "tetra", cells)], fields)
    with drafted(path) as draft:
        meshio.vtu.write(draft, mesh)
        with draft.open("ab") as file:
            file.write(_stamp(space, label))


def _identity(space: Discretisation, label: str) -> dict[str, Any]:
    return {
        "mesh": space.mesh.fingerprint,
        "order": space.order,
        "label": label,
        "fields": ",".join(space.equation.names(space.mesh.dim)),
        "constants": json.dumps(space.equation.constants(), sort_keys=True),
    }


def _stamp(space: Discretisation, label: str) -> bytes:
    digest = hashlib.sha256(json.dumps(_identity(space, label), sort_keys=True).encode())
    return _STAMP + digest.hexdigest().encode() + b" -->\n"


def other_frame(path: Path, space: Discretisation, label: str, vouched: bool) -> str | None:
    """What the file is, unless it is a frame of this problem.

    Frames that were written with restart files of version 1 have no stamp. Those of the right size
    are taken for this problem's if a restart file beside them has `vouched` for that.
    """
    stamp = _stamp(space, label)
    with path.open("rb") as file:
        head = file.read(1024)
        file.seek(max(path.stat().st_size - len(stamp), 0))
        tail = file.read()
    if tail.startswith(_STAMP):
        return None if tail == stamp else "it is a frame of another problem"
    size = b'NumberOfPoints="%d"' % (space.domain.count * space.points.shape[2])
    return None if vouched and size in head else "nothing shows it to be a frame of this problem"


def write_index(path: Path, space: Discretisation, times: Mapping[str, float], label: str) -> None:
    """The `.pvd` file that makes frames a series in time. `times` goes by the frames' names."""
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for name in sorted(times, key=times.__getitem__):
        ElementTree.SubElement(collection, "DataSet", timestep=repr(times[name]), file=name)
    ElementTree.indent(root)
    with drafted(path) as draft:
        text = ElementTree.tostring(root, "utf-8", xml_declaration=True)
        draft.write_bytes(text + b"\n" + _stamp(space, label))


def read_index(path: Path, space: Discretisation, label: str) -> dict[str, float] | None:
    """The times of the frames; None unless the file is an index of this problem."""
    if other_frame(path, space, label, vouched=False):  # an index ends with the same stamp
        return None
    try:
        frames = ElementTree.parse(path).iter("DataSet")
        return {frame.attrib["file"]: float(frame.attrib["timestep"]) for frame in frames}
    except (ElementTree.ParseError, KeyError, ValueError):
        return None


def write_restart(path: PathLike, space: Discretisation, state: State, *, label: str = "") -> None:
    """`label` names the problem, so that another on the same mesh cannot take the file."""
    values = _whole(space, state.values)
    if space.world.rank:
        return
    content = {"values": values, "time": state.time, "step": state.step}
    write_archive(path, {"version": RESTART_VERSION, **content, **_identity(space, label)})


def _difference(archive: Arrays, identity: dict[str, Any]) -> str | None:
    """The first entry that shows a restart file to be of another problem."""
    if archive["version"].item() == 1:
        del identity["constants"]  # that version did not record them
    for key, value in identity.items():
        if (stored := archive[key].item()) != value:
            values = "" if key == "mesh" else f", being {stored!r} there and {value!r} here"
            return f"the {key} entry differs{values}"
    return None


def other_restart(path: Path, space: Discretisation, label: str) -> str | None:
    """What the file is, unless it is a restart file of this problem."""
    try:
        difference = _difference(read_arrays(path, InputError), _identity(space, label))
    except (KeyError, ValueError):
        return "it is no restart file that this meshfuse can read"
    return difference and f"it is the restart file of another problem ({difference})"


def _read_state(path: PathLike, space: Discretisation, identity: dict[str, Any]) -> State:
    """The state of a file that has those entries, at the file's own order."""
    require_storable(space)
    name, archive = repr(os.fspath(path)), read_arrays(path, InputError)
    try:
        if (version := int(archive["version"])) > RESTART_VERSION:
            raise InputError(f"{name} has version {version}, which needs a newer meshfuse")
        if difference := _difference(archive, identity):
            raise InputError(
                f"{name} does not fit this run: {difference}; use the settings that wrote it"
            )
        dim, order = space.mesh.dim, int(archive["order"])
        if not 1 <= order <= MAX_ORDER:
            raise ValueError(f"its order is {order}")
        shape = len(space.equation.names(dim)), space.domain.count, math.comb(order + dim, dim)
        values, time, step = archive["values"], float(archive["time"]), int(archive["step"])
        if values.shape != shape or values.dtype.kind != "f":
            raise ValueError(f"its values are {values.dtype} {values.shape}, not float64 {shape}")
        if not math.isfinite(time):
            raise ValueError(f"its time is {time}")
        return State(torch.from_numpy(values.take(space.elements, 1)).to(space.points), time, step)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{name} is no whole restart file: {error}") from error


def read_restart(path: PathLike, space: Discretisation, *, label: str = "") -> State:
    """The state that was saved for the same mesh, order, equation and label."""
    return _read_state(path, space, _identity(space, label))


def read_initial(path: PathLike, space: Discretisation) -> State:
    """A new start, at time zero, from a restart file of the same mesh and equation.

    Its order and its label may differ. The values are interpolated to this order's nodes.
    """
    identity = _identity(space, "")
    del identity["order"], identity["label"]
    values, dim = _read_state(path, space, identity).values, space.mesh.dim
    if (order := shape_orders(dim)[values.shape[2]]) != space.order:
        values = values @ values.new_tensor(interpolation(order, reference(dim, space.order).nodes))
    return State(values)
