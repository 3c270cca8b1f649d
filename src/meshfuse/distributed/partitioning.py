"""Dividing a graph's nodes among ranks, and one rank's part of the result."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from meshfuse.arrays import Integers
from meshfuse.distributed.halo import Halo
from meshfuse.extras import require_extra

IMBALANCE = 0.05
MAX_SIZE = 1 << 30  # nodes or edges: METIS may number both directions of an edge in 32 bits


def _indices(values: Any, bound: int, name: str) -> Integers:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a vector of integers, got {array.dtype} {array.shape}")
    if array.size and not 0 <= array.min() <= array.max() < bound:
        raise ValueError(
            f"{name} must be from 0 to {bound - 1}, got {array.min()} to {array.max()}"
        )
    return array.astype(np.int64, copy=False)


def _edges(senders: Any, receivers: Any, sources: int, targets: int) -> tuple[Integers, Integers]:
    if max(len(senders), sources + targets) > MAX_SIZE:
        raise ValueError(f"a graph may have up to {MAX_SIZE:,} nodes, and as many edges")
    if len(senders) != len(receivers):
        raise ValueError(f"there are {len(senders)} senders and {len(receivers)} receivers")
    return _indices(senders, sources, "senders"), _indices(receivers, targets, "receivers")


def _balance(owners: Integers, graph: Any, first: int, stop: int, ranks: int) -> None:
    """Move nodes from `first` to `stop` until no rank is far from its share. METIS balances only
    the sum of a bipartite graph's two sets, and may miss that in a small or disconnected graph."""
    share, own = (stop - first) / ranks, owners[first:stop]
    most = max(math.floor(share * (1 + IMBALANCE)), math.ceil(share))
    least = min(math.ceil(share * (1 - IMBALANCE)), math.floor(share))
    while (counts := np.bincount(own, minlength=ranks)).max() > most or counts.min() < least:
        giver, taker = counts.argmax(), counts.argmin()
        moved = max(int(min(counts[giver] - share, share - counts[taker])), 1)
        nodes = np.flatnonzero(own == giver)
        pull = graph[first + nodes] @ ((owners == taker).astype(np.int32) - (owners == giver))
        own[nodes[np.argsort(-pull, kind="stable")[:moved]]] = taker


def _divide(senders: Integers, receivers: Integers, sizes: list[int], ranks: int) -> list[Tensor]:
    """The nodes are numbered through sets of these `sizes`, each of which is balanced."""
    if not isinstance(ranks, int) or ranks < 1 or min(sizes) < 0:
        raise ValueError(f"cannot divide {sizes} nodes among {ranks!r} ranks")
    count = sum(sizes)
    owners = np.zeros(count, np.int64)
    if ranks > 1 and count:
        require_extra("distributed", "pymetis", "scipy")
        import pymetis
        from scipy.sparse import csr_array

        ends = np.stack([senders, receivers])[:, senders != receivers]
        graph = csr_array((np.ones(ends.shape[1], bool), ends), (count, count))
        graph = (graph + graph.T).tocsr()
        if graph.nnz and max(sizes) >= 4 * ranks:  # METIS fails on less
            weights = [max(sizes) // size if size >= 4 * ranks else 1 for size in sizes]
            adjacency = pymetis.CSRAdjacency(graph.indptr, graph.indices)
            found = pymetis.part_graph(ranks, adjacency, vweights=np.repeat(weights, sizes))
            owners[:] = found.vertex_part
        for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
            _balance(owners, graph, stop - size, stop, ranks)
    return list(torch.from_numpy(owners).split(sizes))


def partition(senders: Any, receivers: Any, nodes: int, ranks: int) -> Tensor:
    """The rank that owns each node, with few edges between ranks.

    Each gets its share to within 5%, or one node. For a mesh, the edges join elements that touch.
    """
    [owners] = _divide(*_edges(senders, receivers, nodes, nodes), [nodes], ranks)
    return owners


def partition_bipartite(
    senders: Any, receivers: Any, sources: int, targets: int, ranks: int
) -> tuple[Tensor, Tensor]:
    """The owners of the nodes that send and of those that receive, each set balanced alike."""
    senders, receivers = _edges(senders, receivers, sources, targets)
    of_sources, of_targets = _divide(senders, sources + receivers, [sources, targets], ranks)
    return of_sources, of_targets


class Part:
    """What `rank` holds of a graph: the edges to its nodes, and a halo of the nodes they come from.

    `owners` gives each node's rank, or is a pair for a bipartite graph's sources and targets.
    """

    def __init__(self, senders: Any, receivers: Any, owners: Any, rank: int, ranks: int) -> None:
        if not 0 <= rank < ranks:
            raise ValueError(f"the rank must be from 0 to {ranks - 1}, got {rank}")
        pair = owners if isinstance(owners, tuple) and np.ndim(owners[0]) else (owners, owners)
        of_source, of_target = (_indices(side, ranks, "owners") for side in pair)
        count = len(of_source)
        senders, receivers = _edges(senders, receivers, count, len(of_target))
        origin, home = of_source[senders], of_target[receivers]

        def by_rank(is_taken: Any, other: Integers) -> tuple[Integers, Integers]:
            """Both ends of an exchange order it alike: by rank, and then by node."""
            keys = np.unique(other[is_taken] * count + senders[is_taken])
            return keys % count, np.bincount(keys // count, minlength=ranks)

        sent, self._send_counts = by_rank((origin == rank) & (home != rank), home)
        halo, self._receive_counts = by_rank((home == rank) & (origin != rank), origin)
        owned, targets, edges = (np.flatnonzero(r == rank) for r in (of_source, of_target, home))
        place = np.full(count, -1)
        place[np.concatenate([owned, halo])] = np.arange(len(owned) + len(halo))
        self._sent = torch.from_numpy(place[sent])

        # In the whole graph's numbers.
        self.owned, self.halo = torch.from_numpy(owned), torch.from_numpy(halo)
        self.targets, self.edges = torch.from_numpy(targets), torch.from_numpy(edges)
        # The edges' ends: among `owned` followed by `halo`, and among `targets`.
        self.senders = torch.from_numpy(place[senders[edges]])
        self.receivers = torch.from_numpy(np.searchsorted(targets, receivers[edges]))
        self.neighbours: list[int] = (
            (self._send_counts + self._receive_counts).nonzero()[0].tolist()
        )

    def exchange(self, group: dist.ProcessGroup | None = None) -> Halo:
        """The module that extends the rows of `owned` by those of `halo`."""
        return Halo(self._sent, self._send_counts.tolist(), self._receive_counts.tolist(), group)
