"""One rank's part of the graphs: a band of latitudes, and the mesh nodes that METIS gives it.

An edge between the grid and the mesh is with its grid node, and one along the mesh with its
receiver. So only mesh nodes travel, of which there are few.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from meshfuse.distributed.halo import Halo
from meshfuse.distributed.partitioning import Part, partition
from meshfuse.distributed.world import World, from_first
from meshfuse.graphcast.backbone import Edges, Graphs
from meshfuse.graphcast.errors import InputError


class Halos(NamedTuple):
    """Of mesh nodes."""

    grid: Halo  # those that this rank's grid nodes touch
    mesh: Halo  # those that send to its own mesh nodes


def count_graph_ranks(ranks: int, batch: int, asked: int | None, what: str) -> int:
    """How many ranks share one graph. By default the batch is split first, which sends less."""
    count = asked or ranks // math.gcd(ranks, batch)
    if ranks % count:
        raise InputError(f"{count} ranks for each graph do not divide the job's {ranks}")
    if batch % (ranks // count):
        raise InputError(
            f"with {count} ranks for each graph there are {ranks // count} graphs, "
            f"which do not divide {what} of {batch}"
        )
    return count


def count_forecast_ranks(ranks: int, forecasts: int, asked: int | None) -> int:
    """How many ranks share one graph, where the last round of forecasts may leave teams idle.

    By default there are as many teams as can each have a forecast.
    """
    count = asked or next(
        n for n in range(1, ranks + 1) if not ranks % n and ranks // n <= forecasts
    )
    return count_graph_ranks(ranks, ranks // count, count, "the forecasts")


def band(rows: int, rank: int, ranks: int) -> slice:
    if ranks > rows:
        raise InputError(f"{ranks} ranks are too many for a grid of {rows} latitudes")
    return slice(rows * rank // ranks, rows * (rank + 1) // ranks)


def split_graphs(graphs: Graphs, rows: int, world: World) -> tuple[Graphs, Halos]:
    """The mesh nodes of the result are those that the rank owns, and then the halo `grid`."""
    up, along, down = graphs.grid2mesh, graphs.mesh, graphs.mesh2grid
    nodes, ranks = len(graphs.mesh_nodes), world.size
    owners = from_first(world, lambda: partition(along.senders, along.receivers, nodes, ranks))
    grid_owners = torch.empty(rows, len(graphs.grid_nodes) // rows, dtype=torch.int64)
    for rank in range(ranks):
        grid_owners[band(rows, rank, ranks)] = rank

    on_mesh = Part(along.senders, along.receivers, owners, world.rank, ranks)
    ends = torch.cat([down.senders, up.receivers]), torch.cat([down.receivers, up.senders])
    on_grid = Part(*ends, (owners, grid_owners.flatten()), world.rank, ranks)

    def edges(senders: Tensor, receivers: Tensor, features: Tensor) -> Edges:
        return Edges(senders.to(along.senders), receivers.to(along.senders), features)

    is_down = on_grid.edges < len(down.senders)
    columns = (
        on_grid.senders,
        on_grid.receivers,
        torch.cat([down.features, up.features])[on_grid.edges],
    )
    own_down, own_up = (edges(*(c[taken] for c in columns)) for taken in (is_down, ~is_down))
    own = Graphs(
        graphs.grid_nodes[on_grid.targets],
        graphs.mesh_nodes[torch.cat([on_grid.owned, on_grid.halo])],
        Edges(own_up.receivers, own_up.senders, own_up.features),
        edges(on_mesh.senders, on_mesh.receivers, along.features[on_mesh.edges]),
        own_down,
    )
    return own, Halos(on_grid.exchange(world.group), on_mesh.exchange(world.group))
