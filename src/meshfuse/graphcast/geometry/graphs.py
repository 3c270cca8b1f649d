"""The three graphs with their features, built once and then read from a cache on disk."""

import hashlib
import os
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from meshfuse.archives import Arrays, write_archive
from meshfuse.arrays import Integers, Singles
from meshfuse.graphcast.archives import read_archive
from meshfuse.graphcast.backbone import Edges, Graphs
from meshfuse.graphcast.config import Architecture
from meshfuse.graphcast.errors import InputError, InputWarning
from meshfuse.graphcast.geometry.connectivity import grid_to_mesh, mesh_to_grid
from meshfuse.graphcast.geometry.grid import Grid, Points
from meshfuse.graphcast.geometry.mesh import build_mesh

CACHE_VERSION = 1  # raise it when the graphs or their file change
_GRAPHS = ("grid2mesh", "mesh", "mesh2grid")


def _node_features(points: Points) -> Singles:
    return np.stack([np.cos(points.polar), np.cos(points.azimuth), np.sin(points.azimuth)], -1)


def _edge_features(
    senders: Points, receivers: Points, edges: Integers, scale: float | None
) -> Singles:
    """The sender as the receiver sees it: distance, up, east and north."""
    x, y, z = (senders.positions()[edges[0]].astype(np.float64) - receivers.positions()[edges[1]]).T
    cos_polar, sin_polar, cos_azimuth, sin_azimuth = (
        function(angle, dtype=np.float64)[edges[1]]
        for angle in receivers
        for function in (np.cos, np.sin)
    )
    outward = x * cos_azimuth + y * sin_azimuth  # from the earth's axis
    distance = np.sqrt(x * x + y * y + z * z)
    up, north = outward * sin_polar + z * cos_polar, z * sin_polar - outward * cos_polar
    features = np.stack([distance, up, y * cos_azimuth - x * sin_azimuth, north], axis=-1)
    return (features / (scale or distance.max() or 1)).astype(np.float32)


def _build(grid: Grid, architecture: Architecture) -> Arrays:
    mesh = build_mesh(architecture.mesh_level)
    on_grid, on_mesh = grid.points(), Points.towards(mesh.vertices)
    arrays: Arrays = {"grid_nodes": _node_features(on_grid), "mesh_nodes": _node_features(on_mesh)}
    graphs = (
        (on_grid, on_mesh, grid_to_mesh(grid, mesh, architecture.radius), None),
        (on_mesh, on_mesh, mesh.edges(architecture.multimesh), None),
        (on_mesh, on_grid, mesh_to_grid(grid, mesh), architecture.mesh2grid_scale),
    )
    for name, (senders, receivers, edges, scale) in zip(_GRAPHS, graphs, strict=True):
        arrays[f"{name}_senders"], arrays[f"{name}_receivers"] = edges.astype(np.int32, order="C")
        arrays[f"{name}_features"] = _edge_features(senders, receivers, edges, scale)
    return arrays


def cache_folder() -> Path:
    if folder := os.environ.get("MESHFUSE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshfuse")


def _as_graphs(arrays: Arrays) -> Graphs:
    def tensor(name: str) -> torch.Tensor:
        return torch.tensor(arrays[name])

    edges = (
        Edges(tensor(f"{name}_senders"), tensor(f"{name}_receivers"), tensor(f"{name}_features"))
        for name in _GRAPHS
    )
    return Graphs(tensor("grid_nodes"), tensor("mesh_nodes"), *edges)


def build_graphs(grid: Grid, architecture: Architecture) -> Graphs:
    """GraphCast's graphs for this grid, on the CPU, with the edges in DeepMind's order."""
    settings = (architecture.mesh_level, architecture.multimesh, architecture.radius)
    identity = (CACHE_VERSION, *settings, architecture.mesh2grid_scale, grid.shape)
    key = hashlib.sha256(repr(identity).encode() + grid.lat.tobytes() + grid.lon.tobytes())
    path = cache_folder() / f"graphs-{key.hexdigest()[:32]}.npz"
    with suppress(InputError, KeyError):  # absent or damaged
        arrays = read_archive(path)
        if str(arrays["key"]) == key.hexdigest():
            return _as_graphs(arrays)
    arrays = _build(grid, architecture)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, {"key": key.hexdigest(), **arrays})
    except OSError as error:
        message = f"the graphs are not cached (set MESHFUSE_CACHE): {error}"
        warnings.warn(message, InputWarning, stacklevel=2)
    return _as_graphs(arrays)
