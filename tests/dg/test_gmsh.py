"""Gmsh's files are read as Gmsh meant them, or refused."""

import os
import random
import re
import tracemalloc
from pathlib import Path

import meshio
import numpy as np
import pytest

from meshfuse import dg

MESHES = Path(__file__).with_name("meshes")
SAMPLES = Path(os.environ.get("MESHFUSE_MESHES", Path(__file__).parents[3] / "shared/meshes"))
CHANNELS = sorted(path.name for path in MESHES.glob("channel-*.msh") if "22-all" not in path.name)
LENGTHS = {"duct": 4, "floor": 2, "inlet": 1, "outlet": 1, "plate": 1}  # the plate has two sides


def lengths(mesh):
    edges = {name: np.diff(mesh.face_corners(slots), axis=1) for name, slots in mesh.named.items()}
    return {name: np.linalg.norm(own, axis=2).sum() for name, own in edges.items()}


def periodic_faces(mesh, conditions=None):
    slots = np.flatnonzero(mesh.across < 0)
    across, _ = dg.Discretisation(mesh, 1, dg.Wave(), conditions).domain.across(slots)
    return int((across >= 0).sum())


def assert_is_the_channel(mesh):
    assert (len(mesh.elements), mesh.volumes.sum()) == (24, pytest.approx(2))
    assert lengths(mesh) == pytest.approx(LENGTHS)
    assert periodic_faces(mesh) == 4


@pytest.fixture
def edited(tmp_path):
    def read(name, *changes):
        text = (MESHES / f"channel-{name}.msh").read_bytes()
        for pattern, replacement in changes:
            text, count = re.subn(pattern.encode(), replacement.encode(), text, flags=re.S)
            assert count, pattern
        (tmp_path / "edited.msh").write_bytes(text)
        return dg.read_gmsh(tmp_path / "edited.msh")

    return read


@pytest.mark.parametrize("name", CHANNELS)
def test_every_way_of_saving_gives_the_same_mesh(name):
    assert_is_the_channel(dg.read_gmsh(MESHES / name))


@pytest.mark.parametrize("name", ["22", "41-partitioned"])
@pytest.mark.parametrize(
    "change",
    [
        (r"\n", "\r\n"),
        (r"\A", "\ufeff"),
        (r" ", " \t"),
        (r"\n\Z", ""),
        (r"\A", "$Comments\n$Nodes are below\n$EndComments\n\n"),
        (r"\Z", "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$NodeData\n1\n$EndNodeData\n"),
    ],
)
def test_spacing_and_other_sections_change_nothing(edited, name, change):
    assert_is_the_channel(edited(name, change))


@pytest.mark.parametrize(
    "links",
    [
        "1\n1 2 4\nAffine 1 0 0 2 0 1 0 0 0 0 1 0 0 0 0 1\n0",  # the motion alone
        "1\n1 2 4\n3\n2 1\n3 4\n9 12",  # the nodes alone
        "3\n0 2 1\n1\n2 1\n0 3 4\n1\n3 4\n1 20 40\n1\n9 12",  # the ends only in links of points
        "2\n1 2 4\n3\n2 1\n3 4\n9 12\n1 4 2\n4\n1 2\n4 3\n12 9\n77 88",  # twice, and unsaved nodes
    ],
)
def test_spellings_of_periodic_sides(edited, links):
    assert_is_the_channel(edited("22", (r"(?<=\$Periodic\n).*(?=\n\$End)", links)))


def test_a_cut_between_partitions_does_not_join_the_group_with_its_parents_number(edited):
    # The cuts are the curves whose parent is surface 1. They get group 1, which is the duct's.
    cut = r"(\n\d+ 2 1 2 \d \d(?: \S+){6}) 0( 2 \S+ \S+ )(?=\n)"
    assert_is_the_channel(edited("41-partitioned", (cut, r"\1 1 1\2")))


def test_format_two_loses_its_groups_when_all_is_saved():
    mesh = dg.read_gmsh(MESHES / "channel-22-all.msh")
    assert periodic_faces(mesh) == 4
    with pytest.raises(dg.InputError, match=r"channel-22-all.*'duct' has no faces.*Mesh.SaveAll"):
        periodic_faces(mesh, {"duct": dg.Wall()})


@pytest.mark.parametrize("name", ["piece-22_1.msh", "piece-41_1.msh"])
def test_one_partition_of_several_is_refused(name):
    with pytest.raises(dg.InputError, match="only one partition"):
        dg.read_gmsh(MESHES / name)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("41", (r"\$Nodes.*\$EndNodes", ""), r"lacks \$Nodes"),
        ("41", (r"\$Elements.*\$EndElements", ""), "no triangles"),
        ("41", ("4.1 0 8", "4 0 8"), "its format is 4;"),
        ("41", (r"\$EndPeriodic", ""), r"\$Periodic does not end"),
        ("41", (r"\$Periodic", "Periodic"), "'Periodic' where a section should begin"),
        ("41", (r"\n1 1 1 3\n", "\n1 77 1 3\n"), "lacks entity 77"),
        ("22", ("5 1 0.25", "5 1 0,25"), "'0,25', which is no number"),
        ("22", (r"Nodes\n18", "Nodes\n17"), "longer than its counts"),
        ("22", (r"Nodes\n18", "Nodes\n999999999999"), "shorter than its counts"),
        ("22", (r"\n6 1 0.75", "\n5 1 0.75"), "two nodes with the tag 5"),
        ("22", (r"\n6 1 0.75", "\n66 1 0.75"), "the node 6, which"),
        ("22", (r"\n6 1 0.75", "\n6.5 1 0.75"), "6.5 where an integer"),
        ("22", ("6 1 0.75 0", "6 1 0.75 nan"), "plane"),
        ("22", (r"\n1 1 2 1 1", "\n1 999 2 1 1"), "unknown type 999"),
        ("22", ('1 2 "floor"', '1 1 "floor"'), "named both 'duct' and 'floor'"),
        ("22", ('1 2 "floor"', '1 9 "2"'), "an unnamed group with the number 2"),
    ],
)
def test_damage_is_named_with_the_file(edited, name, change, message):
    with pytest.raises(dg.InputError, match=f"edited.msh.*{message}"):
        edited(name, change)


def test_memory_does_not_follow_the_tags(tmp_path):
    a, b, c = 7, 2**32 + 7, 10**15
    (tmp_path / "a.msh").write_text(
        f"$MeshFormat\n4.1 0 8\n$EndMeshFormat\n$Nodes\n1 3 {a} {c}\n2 1 0 3\n{c}\n{a}\n{b}\n"
        f"0 0 0\n2 0 0\n0 3 0\n$EndNodes\n"
        f"$Elements\n1 1 1 1\n2 1 2 1\n1 {a} {b} {c}\n$EndElements\n"
    )
    tracemalloc.start()
    try:
        mesh = dg.read_gmsh(tmp_path / "a.msh")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert mesh.volumes.tolist() == [pytest.approx(3)]
    assert peak < 1 << 20


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("version", ["2.2", "4.1"])
def test_files_of_another_writer(tmp_path, version, binary):
    box = dg.box(2, 3)
    data = meshio.Mesh(box.vertices, [("tetra", box.elements)])
    meshio.gmsh.write(tmp_path / "a.msh", data, version, binary)
    assert dg.read_gmsh(tmp_path / "a.msh").fingerprint == box.fingerprint


def test_a_binary_file_with_its_bytes_the_other_way_round(tmp_path):
    nodes = np.array([(1, [0, 0, 0]), (2, [2, 0, 0]), (3, [0, 3, 0])], ">i4, (3,)>f8").tobytes()
    elements = np.array([2, 1, 0, 1, 1, 2, 3], ">i4").tobytes()
    (tmp_path / "a.msh").write_bytes(
        b"$MeshFormat\n2.2 1 8\n\0\0\0\1\n$EndMeshFormat\n$Nodes\n3\n%b\n$EndNodes\n"
        b"$Elements\n1\n%b\n$EndElements\n" % (nodes, elements)
    )
    assert dg.read_gmsh(tmp_path / "a.msh").vertices.tolist() == [[0, 0], [2, 0], [0, 3]]


def damaged(data, generator):
    at, kind = generator.randrange(len(data)), generator.randrange(5)
    if kind == 0:
        return data[:at] + bytes([generator.randrange(256)]) + data[at + 1 :]
    if kind == 1:
        return data[:at] + data[at + generator.choice([1, 4, 8, 50, len(data)]) :]
    if kind == 2:
        return data[:at] + generator.choice([b"\xff" * 8, b"\0" * 8, b"\x7f" * 8]) + data[at + 8 :]
    if kind == 3:
        lines = data.split(b"\n")
        lines[generator.randrange(len(lines))] = generator.choice(lines)
        return b"\n".join(lines)
    number = generator.choice(list(re.finditer(rb"[-\d.]+", data)))
    other = generator.choice(
        b"0 1 2 3 -1 15 nan inf 1e308 1e200 4294967296 9007199254740991".split()
    )
    return data[: number.start()] + other + data[number.end() :]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*CHANNELS, "wedge.msh"])
def test_random_damage_is_refused_or_gives_a_mesh(name, tmp_path):
    """No other error, no warning and no hang. MESHFUSE_SLOW=1 tries fifty times as many."""
    data, generator, refused = (MESHES / name).read_bytes(), random.Random(name), 0
    trials = 2000 if os.environ.get("MESHFUSE_SLOW") == "1" else 40
    for _ in range(trials):
        (tmp_path / name).write_bytes(damaged(data, generator))
        try:
            mesh = dg.read_gmsh(tmp_path / name)
            periodic_faces(mesh, dict.fromkeys({"duct", "plate"} & set(mesh.named), dg.Wall()))
        except dg.InputError:
            refused += 1
    assert refused > trials / 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "volume", "names", "periodic"),
    [
        ("annulus", 0.735267103881, {"exter", "inter"}, 0),
        ("box", 1, {"front", "back", "top"}, 0),
        ("cuubat", 2, {"boundary"}, 0),
        ("periodic-annulus-sector", 1.57664223927, set("1234"), 12),
        ("square", 1, {"left", "right", "top"}, 0),
    ],
)
def test_other_peoples_meshes(name, volume, names, periodic):
    if not SAMPLES.is_dir():
        pytest.skip("set MESHFUSE_MESHES to a folder with scikit-fem's and MFEM's sample meshes")
    mesh = dg.read_gmsh(SAMPLES / f"{name}.msh")
    assert mesh.volumes.sum() == pytest.approx(volume, rel=1e-11)
    assert (set(mesh.boundary_names), periodic_faces(mesh)) == (names, periodic)
