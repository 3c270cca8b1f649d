"""One rank's real part of a growing job, under PyTorch's fake process group.

It measures everything but the network, and judges only the elements that touch no other rank.
"""

import time
from functools import partial
from typing import Any

import numpy as np
import torch

from meshfuse import dg
from meshfuse.bench.cases import WHOLE_MACHINE, Case
from meshfuse.bench.cold import with_empty_caches
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.bench.simulation import simulated
from meshfuse.dg.cases import vortex
from meshfuse.dg.joining import touching
from meshfuse.dg.lattice import PeriodicBox, blocks_along_axes
from meshfuse.dg.reference import reference
from meshfuse.dg.solver import STAGES, one_stage
from meshfuse.dg.topology import Division, Piece
from meshfuse.diagnostics.explain import explain
from meshfuse.diagnostics.measure import median_milliseconds, relative_errors, wall_seconds
from meshfuse.distributed import partition

CELLS = 20  # a side of each rank's block: 48,000 tetrahedra
ORDER = 3
JOBS = [(2, "box"), (8, "box"), (32, "box"), (128, "box"), (256, "box"), (64, "METIS")]


class _CutByMetis(PeriodicBox):
    def __init__(self, cells: list[int], ranks: int) -> None:
        super().__init__(cells)
        pairs = np.stack(touching(self))
        self.owners = partition(pairs[0], pairs[1], self.count, ranks).numpy()
        meet = np.zeros((ranks, ranks), bool)
        meet[*self.owners[pairs]] = True
        self.busiest = int((meet | meet.T).sum(1).argmax())

    def divide(self, rank: int, ranks: int) -> Division:
        return Division(np.flatnonzero(self.owners == rank), self.owners.take)


def one_rank(cells: int, ranks: int, kind: str, backend: str) -> dict[str, Any]:
    """With METIS, the rank with the most neighbours; the set-up then leaves out METIS itself."""
    sides = [cells * count for count in blocks_along_axes(ranks, [cells] * 3)]
    box = _CutByMetis(sides, ranks) if kind == "METIS" else PeriodicBox(sides)
    rank = box.busiest if isinstance(box, _CutByMetis) else ranks // 2
    with simulated(rank, ranks) as world:
        reference(3, ORDER)
        torch.zeros(1, device=world.device)  # starting CUDA is no part of the set-up
        began = time.perf_counter()
        gas, exact = vortex(box)
        space = dg.Discretisation(box, ORDER, gas, world=world)
        figures = {"setup_seconds": time.perf_counter() - began}

        state = exact(space.points, space.points.new_zeros(()))
        state *= 1 + 0.01 * torch.rand_like(state)  # a block outside the vortex would be uniform
        stages = [state.new_tensor(stage) for stage in STAGES]
        given = space, state, torch.zeros_like(state), state.new_tensor([0, 1e-3])
        expected = one_stage(*given, stages[0])[1]
        torch.compile(one_stage)  # importing the compiler is no part of compiling
        compiled = torch.compile(one_stage, backend=backend, dynamic=False, fullgraph=True)
        figures["compile_seconds"] = wall_seconds(
            partial(compiled, *given, stages[0]), world.device
        )
        [figures["milliseconds"]] = median_milliseconds(
            [lambda: [compiled(*given, stage) for stage in stages]], world.device
        )

        piece = Piece(box, box.divide(rank, ranks), rank, ranks)
        inner = np.setdiff1d(np.arange(len(space.elements)), piece.received // 4)
        increment = compiled(*given, stages[0])[1]
        [figures["error"]] = relative_errors([increment[:, inner]], [expected[:, inner]])
        report = explain(one_stage, (*given, stages[0]))
    figures["calls"] = report.nodes_after if backend == "meshfuse" else report.nodes_before
    figures["neighbours"] = int(np.count_nonzero(piece.counts))
    face_bytes = 8 * len(state) * reference(3, ORDER).face_nodes.shape[1]
    return figures | {"halo_bytes": len(piece.sent) * face_bytes}


def measure(side: int, ranks: int, kind: str, _job: Job) -> Result:
    stock, ours = (
        with_empty_caches(one_rank, side, ranks, kind, name) for name in ("inductor", "meshfuse")
    )
    cells = {"neighbours": str(ours["neighbours"]), "halo KiB": f"{ours['halo_bytes'] / 1024:.0f}"}
    cells["set-up s"] = f"{ours['setup_seconds']:.2f}"
    for name, own in (("stock", stock), ("ours", ours)):
        cells[f"{name} calls"] = str(own["calls"])
        cells[f"{name} compile s"] = f"{own['compile_seconds']:.1f}"
        cells[f"{name} ms"] = f"{own['milliseconds']:.2f}"
    figures = {"stock": stock, "ours": ours}
    return Result(cells, figures, ours["error"] < 1e-12)


def cases() -> list[Case]:
    """Each case times a cold compile and then a step, so it runs alone."""
    return [
        Case(f"{ranks} ranks, {kind}", partial(measure, CELLS, ranks, kind), slots=WHOLE_MACHINE)
        for ranks, kind in JOBS
    ]
