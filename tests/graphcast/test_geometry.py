import time

import numpy as np
import pytest
import torch
from support.graphcast.weather import CHECKPOINT, GOLDEN

from meshfuse.graphcast import Architecture, Grid, InputError, build_graphs
from meshfuse.graphcast.geometry import graphs
from meshfuse.graphcast.geometry.grid import Points
from meshfuse.graphcast.geometry.mesh import build_mesh

EXPECTED = dict(np.load(GOLDEN / "graph.npz"))
THEIR_ANGLES = Points.at(EXPECTED["mesh_lat"], EXPECTED["mesh_lon"])


def golden_graphs():
    return build_graphs(Grid.regular(10), CHECKPOINT.architecture)


def test_the_mesh_has_their_bits():
    mesh = build_mesh(2)
    np.testing.assert_array_equal(mesh.vertices, EXPECTED["mesh_vertices"])
    np.testing.assert_array_equal(mesh.faces, EXPECTED["mesh_faces"])


def test_the_mesh_has_their_angles_to_the_last_bits():
    """Their code and ours take float32 `arccos` and `arctan2`, which NumPy rounds by the CPU."""
    angles = Points.towards(EXPECTED["mesh_vertices"])
    last_bit = np.spacing(np.float32(2 * np.pi))
    np.testing.assert_allclose(angles, THEIR_ANGLES, rtol=0, atol=2 * last_bit)


def test_the_graphs_are_theirs_given_their_angles(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr(Points, "towards", lambda vertices: THEIR_ANGLES)
    built = golden_graphs()
    for name in ("grid2mesh", "mesh", "mesh2grid"):
        edges = getattr(built, name)
        np.testing.assert_array_equal(edges.senders, EXPECTED[f"{name}_senders"])
        np.testing.assert_array_equal(edges.receivers, EXPECTED[f"{name}_receivers"])
        np.testing.assert_allclose(edges.features, EXPECTED[f"{name}_edge_features"], atol=1e-6)
    np.testing.assert_allclose(built.grid_nodes, EXPECTED["grid_node_features"], atol=1e-6)
    np.testing.assert_allclose(built.mesh_nodes, EXPECTED["mesh_node_features"], atol=1e-6)


@pytest.mark.parametrize(
    ("resolution", "level", "radius", "facts"),
    [
        (1, 5, 0.6, (101_892, 81_900, 988_560_309)),
        (0.25, 6, 0.5999912857713345, (1_618_745, 327_660, 62_953_708_932)),
    ],
)
def test_the_published_sizes(resolution, level, radius, facts):
    start = time.process_time()
    built = build_graphs(Grid.regular(resolution), Architecture(mesh_level=level, radius=radius))
    assert time.process_time() - start < 30
    sizes = len(built.grid2mesh.senders), len(built.mesh.senders), built.mesh2grid.senders.sum()
    assert sizes == facts


def test_without_the_multimesh_only_the_finest_edges_stay():
    built = build_graphs(Grid.regular(10), Architecture(mesh_level=2, multimesh=False))
    assert len(built.mesh.senders) == 60 * 4**2
    assert built.mesh.features[:, 0].min() > 0.8


def test_the_cache_is_used(monkeypatch):
    first = golden_graphs()
    monkeypatch.setattr(graphs, "_build", None)
    torch.testing.assert_close(golden_graphs(), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:30000] + bytes(64) + data[30064:],
        lambda data: data.replace(b"'shape': (684, 3)", b"'shape': (683, 3)"),
        lambda data: (GOLDEN / "graph.npz").read_bytes(),
    ],
)
def test_a_damaged_cache_is_rebuilt(damage, monkeypatch, tmp_path):
    monkeypatch.setenv("MESHFUSE_CACHE", str(tmp_path))
    first = golden_graphs()
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(broken := damage(whole))
    assert broken != whole
    torch.testing.assert_close(golden_graphs(), first, rtol=0, atol=0)
    assert len(path.read_bytes()) == len(whole)
    assert path.read_bytes() != broken


def test_a_cache_that_cannot_be_written_only_warns(monkeypatch):
    monkeypatch.setenv("MESHFUSE_CACHE", str(GOLDEN / "input.nc" / "cache"))
    with pytest.warns(UserWarning, match="not cached"):
        assert len(golden_graphs().grid_nodes) == 684


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Grid.regular(0.7), "divide 180"),
        (lambda: Grid.regular(0.01), "30,000,000"),
        (lambda: Grid([0, 91], [0]), "lat"),
        (lambda: Grid([-60, 0, 60, 90], [0]).area_weights(), "evenly spaced"),
        (lambda: Architecture(mesh_level=14), "mesh_level"),
        (lambda: build_graphs(Grid.regular(1), Architecture(radius=60)), "past the limit"),
        (lambda: build_graphs(Grid.regular(10), Architecture(mesh_level=1, radius=1e-9)), "small"),
    ],
)
def test_limits(make, named):
    with pytest.raises(InputError, match=named):
        make()
