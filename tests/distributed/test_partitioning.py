import math

import numpy as np
import pytest
import torch

from meshfuse.dg.joining import touching
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.topology import Piece
from meshfuse.distributed import Halo, Part, partition, partition_bipartite


def assert_balanced(owners, ranks):
    share, counts = len(owners) / ranks, np.bincount(owners, minlength=ranks)
    assert (abs(counts - share) <= max(0.05 * share, 1 - 1e-9)).all(), counts


@pytest.mark.parametrize("ranks", [1, 2, 7, 40])
def test_a_mesh_is_balanced_and_little_is_cut(ranks, capfd):
    box = PeriodicBox([60, 60])
    senders, receivers = touching(box)
    owners = partition(senders, receivers, box.count, ranks)
    assert_balanced(owners, ranks)
    assert (owners[senders] != owners[receivers]).sum() < 150 * math.sqrt(ranks)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("nodes", "edges"), [(0, 0), (3, 5), (50, 0), (50, 8), (400, 3000)])
def test_tiny_loose_and_lopsided_graphs_are_balanced(nodes, edges, capfd):
    senders = torch.randint(max(nodes, 1), (edges,))
    assert_balanced(partition(senders, senders % 3, nodes, 5), 5)
    for owners in partition_bipartite(senders, senders % 3, nodes, 23, 5):
        assert_balanced(owners, 5)
    assert capfd.readouterr() == ("", "")


def test_the_parts_of_a_bipartite_graph_fit_together():
    senders = torch.arange(3000).repeat(2)
    receivers = (senders + torch.randint(30, (6000,))) % 3000 // 10
    owners = partition_bipartite(senders, receivers, 3000, 300, 4)
    parts = [Part(senders, receivers, owners, rank, 5) for rank in range(5)]
    assert torch.cat([part.edges for part in parts]).sort().values.equal(torch.arange(6000))
    for rank, part in enumerate(parts):
        assert torch.cat([part.owned, part.halo])[part.senders].equal(senders[part.edges])
        assert part.targets[part.receivers].equal(receivers[part.edges])
        assert set(owners[0][part.halo].tolist()) <= set(part.neighbours) - {rank}
        assert all(rank in parts[other].neighbours for other in part.neighbours)
        assert len(part.halo) < 150
    assert not parts[4].neighbours


@pytest.mark.parametrize(
    ("cells", "ranks"),
    [([1, 1], 3), ([7, 7], 6), ([5, 5, 5], 12), ([3, 3, 3], 35), ([8, 4, 4], 16)],
)
def test_a_box_is_divided_by_formulas(cells, ranks):
    box = PeriodicBox(cells)
    divisions = [box.divide(rank, ranks) for rank in range(ranks)]
    owners = divisions[0].owner(np.arange(box.count))
    assert np.ptp(np.bincount(owners, minlength=ranks)) <= 1
    for rank, division in enumerate(divisions):
        assert division.elements.tolist() == np.flatnonzero(owners == rank).tolist()


def test_a_rank_of_a_vast_box_builds_its_own_block_only():
    box = PeriodicBox([256] * 3)
    piece = Piece(box, box.divide(5, 64**3), 5, 64**3)
    assert piece.counts[piece.counts > 0].tolist() == [2 * 4 * 4] * 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: partition([0], [5], 5, 2), "receivers must be from 0 to 4"),
        (lambda: partition([0.5], [1], 5, 2), "vector of integers"),
        (lambda: partition([0], [1, 2], 5, 2), "1 senders and 2 receivers"),
        (lambda: partition([0], [1], 5, 0), "among 0 ranks"),
        (lambda: partition([0], [1], 1 << 31, 2), "up to"),
        (lambda: Part([0], [1], [0, 2], 0, 2), "owners must be from 0 to 1"),
        (lambda: Part([0], [1], [0, 1], 0, 2).exchange(), "the group has 1 ranks"),
        (lambda: Halo(torch.arange(3), [2], [2]), "the 2 rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
