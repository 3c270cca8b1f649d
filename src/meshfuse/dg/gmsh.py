"""Reading Gmsh's files."""

import os
from typing import Any

import meshio
import numpy as np

from meshfuse.dg.errors import InputError, place
from meshfuse.dg.mesh import Mesh
from meshfuse.files import PathLike

MAX_FILE_BYTES = 4 << 30
_SIMPLICES = {1: "line", 2: "triangle", 3: "tetra"}
# What meshio's parser raises on a damaged file.
_DAMAGE = (meshio.ReadError, ValueError, LookupError, OverflowError, AssertionError, MemoryError)


def _boundaries(data: Any, dim: int) -> dict[str, Any]:
    """A physical group without a name is named by its number."""
    names = {int(tag): name for name, (tag, own) in data.field_data.items() if own == dim - 1}
    groups: dict[str, list[Any]] = {}
    for block, tags in zip(data.cells, data.cell_data.get("gmsh:physical", ()), strict=False):
        if block.type == _SIMPLICES[dim - 1]:
            for tag in np.unique(tags[tags > 0]).tolist():
                groups.setdefault(names.get(tag, str(tag)), []).append(block.data[tags == tag])
    return {name: np.concatenate(faces) for name, faces in groups.items()}


def read_gmsh(path: PathLike) -> Mesh:
    """A `.msh` file of format 2.2 or 4.1. Physical groups of faces become the boundary names."""
    name = repr(os.fspath(path))
    if os.path.getsize(path) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than {MAX_FILE_BYTES >> 30} GiB")
    with open(path, "rb") as file:  # meshio would take a last number that was cut short
        file.seek(max(os.path.getsize(path) - 4096, 0))
        if not b"".join(file.read().split()[-1:]).startswith(b"$End"):
            raise InputError(f"{name} is no whole Gmsh file: its last section does not end")
    try:
        data = meshio.gmsh.read(path)
    except _DAMAGE as error:
        raise InputError(f"{name} is no whole Gmsh file of format 2.2 or 4.1: {error!r}") from error
    dim = max((block.dim for block in data.cells), default=0)
    if dim < 2:
        raise InputError(f"{name} has no triangles or tetrahedra; is their physical group missing?")
    blocks = [block for block in data.cells if block.dim == dim]
    for block in blocks:
        if block.type != _SIMPLICES[dim]:
            where = place(data.points[block.data[0]].mean(0))
            raise InputError(
                f"{name} has an element of type {block.type} at {where}; "
                "only straight-sided triangles and tetrahedra are supported"
            )
    if dim == 2 and np.ptp(data.points[:, 2]) > 1e-10 * np.ptp(data.points, 0).max():
        raise InputError(f"the triangles in {name} do not lie in a plane of constant z")
    elements = np.concatenate([block.data for block in blocks])
    # Format 2.2 lists an element once for each group that it is in.
    _, firsts = np.unique(np.sort(elements, 1), axis=0, return_index=True)
    return Mesh(data.points[:, :dim], elements[np.sort(firsts)], _boundaries(data, dim))
