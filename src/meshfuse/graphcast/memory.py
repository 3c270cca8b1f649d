"""Choosing the fastest schedule that fits a memory limit, by counting the large tensors."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch

from meshfuse.graphcast.backbone import Graphs
from meshfuse.graphcast.config import Architecture, Task, require_positive
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.layout import Layout
from meshfuse.graphcast.schedule import MAX_CHUNKS, Schedule
from meshfuse.ops.layer import kernel_wins
from meshfuse.passes import profit

GIB = 1 << 30
_DEFAULT_SHARE = 0.85  # of the device's memory
_MARGIN = 1.03
_GPU_MARGIN = 1.08  # its allocator also holds gaps between tensors
_GPU_WORKSPACE = 128 << 20  # cuBLAS's, and the allocator's rounding
# Times the largest tensor. PyTorch's allocator, simulated on the allocations of a forecast at
# 0.25°, needs 9.25 GiB for a peak of 6.6 without chunks, and 8.25 for 6.1 with four.
_PINNED_BLOCKS = 2.25
_BYTES_AN_EDGE = 24
_RANGE_OVERHEAD = 1 / 8  # of a whole edge tensor: partial sums, the plan and permuted features
_CHUNK_COST = 0.5  # the time of a chunk's work on the whole mesh, in recomputed layers
_UNEVEN = 1.08  # the largest part of a split graph, over the mean
_WITH_HALO = 2  # a rank's mesh nodes, over those that it owns


class _Counts(NamedTuple):
    """How many [rows, width] tensors are held, with one hidden layer."""

    edges_forward: float  # at once, with the embedding
    nodes_forward: float
    message_saved: float  # by a message network, for backward
    block_saved: float  # by any other block
    hidden_saved: float  # more, for each further hidden layer
    edges_backward: float  # at once, beyond those saved


_FUSED = _Counts(3.1, 2, 3, 3, 1, 2)
_PLAIN = _Counts(6.1, 3, 7, 4.5, 2, 3)


class _Sizes(NamedTuple):
    """In bytes: one latent tensor on each set of edges and nodes, and the weather."""

    up: int
    along: int
    down: int
    grid: int
    mesh: int
    x: int  # the stacked input
    history: int
    frame: int


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    task: Task
    layout: Layout
    graphs: Graphs
    dtype: torch.dtype
    device: torch.device
    fused: bool  # whether the backend's kernels run it
    batch: int = 1
    training_steps: int = 0  # in the loss; zero for a forecast
    ranks: int = 1  # that split the graphs
    sharing: int = 1  # ranks on this device

    def _sizes(self) -> _Sizes:
        graphs, layout, element = self.graphs, self.layout, self.dtype.itemsize
        edges = (graphs.grid2mesh.senders, graphs.mesh.senders, graphs.mesh2grid.senders)
        row = self.batch * self.architecture.width * element
        share = 1 if self.ranks == 1 else _UNEVEN / self.ranks
        counts = [share * len(rows) for rows in (*edges, graphs.grid_nodes)]
        with_halo = min(_WITH_HALO * share, 1) * len(graphs.mesh_nodes)
        latent = (row * math.ceil(count) for count in (*counts, with_halo))
        points = self.batch * math.ceil(counts[-1])
        weather = (layout.inputs * element, layout.inputs * 4, layout.outputs * 4)
        return _Sizes(*latent, *(points * size for size in weather))

    def _parameters(self) -> int:
        model, layout = self.architecture, self.layout
        squares = 5 * model.depth + 11 + (2 * model.depth + 11) * model.hidden_layers
        return (2 * layout.inputs + layout.outputs + squares * model.width) * model.width

    def _edges_in_ranges(self, edges: int, sums: int) -> float | None:
        """What an encoder or a decoder holds for its edges, if the backend takes them in ranges."""
        model = self.architecture
        is_run = model.hidden_layers and model.norm != "none" and self.batch == self.ranks == 1
        has_kernel = self.fused and kernel_wins([model.width], model.width, self.dtype)
        if is_run and has_kernel and profit.repays_ranges(edges, sums):
            return sums + 2 * profit.RANGE_BYTES + _RANGE_OVERHEAD * edges
        return None

    def _forecast_bytes(self, schedule: Schedule, size: _Sizes, count: _Counts) -> float:
        chunks, cached = schedule.chunks, schedule.cache and schedule.chunks == 1
        edges = count.edges_forward - cached
        held = size.grid + (size.x if chunks > 1 or not self.fused else 0)
        up, down = edges * size.up, edges * size.down + size.grid * (chunks > 1)
        if chunks == 1 and not cached:
            up = self._edges_in_ranges(size.up, 2 * size.mesh) or up
            if ranged := self._edges_in_ranges(size.down, size.grid):
                down = ranged + 2 * size.grid  # the grid's projection is in float32
        encoder = (up + count.nodes_forward * size.grid) / chunks + 8 * size.mesh
        stages = (
            size.x if self.fused else size.history + 2 * size.x,  # normalising and stacking
            size.x + size.grid + encoder,
            held + (count.edges_forward + 1) * (size.along + size.mesh),
            held + down / chunks,
            (1.5 if self.fused else 2.5) * size.frame,
        )
        embeddings = cached * (size.up + size.along + size.down + size.mesh)
        unwritten = size.frame * (self.task.history == 1)
        return 4 * self._parameters() + size.history + unwritten + embeddings + max(stages)

    def _training_bytes(self, schedule: Schedule, size: _Sizes, count: _Counts) -> float:
        deeper = count.hidden_saved * (self.architecture.hidden_layers - 1)
        block, message = count.block_saved + deeper, count.message_saved + deeper
        on_edges = block + message - 1
        kept_hidden = self.fused * self.architecture.hidden_layers  # by a block that is recomputed
        widened = 0 if self.fused else 2
        encoder = (on_edges + widened) * size.up + 2 * block * size.grid + size.x
        decoder = on_edges * size.down + (2 * block + 1) * size.grid
        layer = message * size.along + (block + 2) * size.mesh

        depth = self.architecture.depth
        again = sum(map(schedule.recomputes_layer, range(depth)))
        together = schedule.layers_together(depth, is_split=self.ranks > 1)
        start = (block - 1) * size.along + 2 * block * size.mesh
        on_mesh = (again - together) * (size.along + size.mesh) + (depth - again) * layer
        on_mesh += 3 * size.mesh if together else start
        saved = on_mesh
        up, down = count.edges_backward * size.up, count.edges_backward * size.down
        if schedule.recompute == "none":
            saved, working = saved + encoder + decoder, max(up, down)
        else:
            saved += size.x + size.grid
            encoder += kept_hidden * 2 * (size.up + size.grid)
            decoder += kept_hidden * 2 * (size.down + size.grid)
            working = max(encoder + up, decoder + down) / schedule.chunks
        layer += (again > 0) * kept_hidden * (size.along + size.mesh)
        region = together * layer + start + size.along - on_mesh  # the later layers are done
        working = max(working, max(layer, region) + count.edges_backward * size.along)
        if not (self.fused and schedule.recompute != "none"):
            working += size.grid  # its gradient, which otherwise takes the grid's own place

        steps = self.training_steps
        batches = 2 * (size.history + steps * size.frame)  # this one and the next
        # Predictions and their errors, and the gradients of the frames that feed a later step.
        frames = (2 * steps - 1) * size.frame + (steps > 1) * 2 * size.history
        kept = saved * (1 if schedule.recompute_steps else steps)
        return 20 * self._parameters() + batches + frames + kept + working

    def peak_bytes(self, schedule: Schedule) -> float:
        """An estimate that errs on the high side."""
        graphs = self.graphs
        edges = sum(len(e.senders) for e in (graphs.grid2mesh, graphs.mesh, graphs.mesh2grid))
        fixed = _BYTES_AN_EDGE * edges + _GPU_WORKSPACE * (self.device.type == "cuda")
        tensors = self._training_bytes if self.training_steps else self._forecast_bytes
        return (_GPU_MARGIN if self.device.type == "cuda" else _MARGIN) * (
            fixed + tensors(schedule, self._sizes(), _FUSED if self.fused else _PLAIN)
        )

    def _reserved_bytes(self, schedule: Schedule) -> float:
        """With the allocator's gaps: a frame that is cut from a large freed block pins it all."""
        size, peak = self._sizes(), self.peak_bytes(schedule)
        largest = max(size.up, size.down) / schedule.chunks
        is_ranged = not (self.training_steps or schedule.cache or schedule.chunks > 1)
        if is_ranged and self._edges_in_ranges(size.down, size.grid):
            largest = 2 * size.grid
        return max(peak, peak / _GPU_MARGIN + _PINNED_BLOCKS * largest)

    def _fastest_first(self) -> Iterator[Schedule]:
        counts = [1 << power for power in range(MAX_CHUNKS.bit_length())]
        if not self.training_steps:
            yield Schedule()
            yield from (Schedule(chunks=chunks, cache=False) for chunks in counts)
            return
        for steps in (False, True)[: self.training_steps]:
            yield Schedule(recompute_steps=steps)
            grid = Schedule(recompute="grid", recompute_steps=steps)
            # More than 16 chunks would cost more than recomputing every layer does.
            pairs = product(counts[:5], range(self.architecture.depth * 3 // 4 + 1))
            for chunks, layers in sorted(pairs, key=lambda pair: _CHUNK_COST * pair[0] + pair[1]):
                yield replace(grid, chunks=chunks, recompute_layers=layers)
            for chunks in counts if steps or self.training_steps == 1 else counts[:5]:
                yield Schedule(chunks=chunks, recompute="all", recompute_steps=steps)

    def schedule_within(self, max_memory: float | None) -> Schedule:
        """`max_memory` is in GiB. The default follows from the device's total memory, not from what
        is free, so that a second run sums in the same order."""
        if max_memory is not None:
            require_positive("the memory limit", max_memory)
        limit = max_memory or _DEFAULT_SHARE * total_memory(self.device) / self.sharing / GIB
        count = self._reserved_bytes if caps_allocator(self.device, max_memory) else self.peak_bytes
        needs = {schedule: count(schedule) / GIB for schedule in self._fastest_first()}
        for schedule, need in needs.items():
            if need <= limit:
                return schedule
        least = min(needs.values())
        raise InputError(
            f"this model needs about {1.01 * least:.3g} GiB, past the limit of {limit:.3g}"
        )


def caps_allocator(device: torch.device, max_memory: float | None) -> bool:
    """Whether the limit also holds for a GPU's cache of freed memory."""
    return device.type == "cuda" and (max_memory or 0) >= 1


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 1 << 62
