"""What the forecast and the training share: where and how a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshfuse.distributed.world import World, from_first
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.geometry.graphs import build_graphs
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.layout import Domain, Layout
from meshfuse.graphcast.memory import GIB, Workload, caps_allocator, total_memory
from meshfuse.graphcast.model import GraphCast
from meshfuse.graphcast.schedule import Schedule
from meshfuse.graphcast.statistics import Statistics
from meshfuse.kernels.runtime.limits import why_no_kernels


@dataclass(frozen=True)
class Runtime:
    dtype: torch.dtype = torch.float32
    max_memory: float | None = None  # GiB
    compile: bool | None = None  # None: on a GPU, since a CPU rarely repays the wait
    schedule: Schedule | None = None  # None: the fastest within the limit
    world: World = field(default_factory=World)  # the ranks that split one graph

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def compiles(self) -> bool:
        return self.device.type == "cuda" if self.compile is None else self.compile

    def compiled(self, module: Any) -> Any:
        if self.compiles:
            module.compile(backend="meshfuse")
        return module

    def build(
        self,
        checkpoint: Checkpoint,
        statistics: Statistics,
        domain: Domain,
        *,
        batch: int = 1,
        training_steps: int = 0,
    ) -> GraphCast:
        """The model, on the device and within the memory limit."""
        architecture, task = checkpoint.architecture, checkpoint.task
        fused = self.compiles and why_no_kernels(self.device, self.dtype) is None
        sizes = (Layout(task, domain), build_graphs(domain.grid, architecture))
        work = Workload(
            architecture, task, *sizes, self.dtype, self.device, fused, batch, training_steps
        )
        work = replace(work, ranks=self.world.size, sharing=self.world.sharing)
        # The ranks must agree, since a step that is recomputed repeats its exchanges.
        schedule = self.schedule or from_first(
            self.world, lambda: work.schedule_within(self.max_memory)
        )
        model = GraphCast(
            checkpoint, statistics, domain, dtype=self.dtype, schedule=schedule, world=self.world
        )
        if not training_steps:
            model.backbone.to(self.dtype)  # once, and not at each step
        return self.compiled(model.to(self.device))

    @contextmanager
    def settings(self) -> Iterator[None]:
        """The same bits on every run, and a GPU's cache of freed memory within the limit too."""
        options: Any = torch.utils.deterministic
        was_on = torch.are_deterministic_algorithms_enabled()
        was_filling, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
        torch.use_deterministic_algorithms(True)
        limit, is_limited = self.max_memory or 0, caps_allocator(self.device, self.max_memory)
        if is_limited:
            share = limit * GIB / total_memory(self.device)
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self.device)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_on)
            options.fill_uninitialized_memory = was_filling
            if is_limited:
                torch.cuda.set_per_process_memory_fraction(1.0, self.device)


def check_resolution(
    checkpoint: Checkpoint, grid: Grid, interpolate: str, insist: str | None = None
) -> None:
    """Messages are summed, so on another grid the weights see inputs of another size.

    The remedies have a place for a resolution: the checkpoint's, and for `insist` the grid's.
    """
    trained = checkpoint.resolution
    if not trained or abs(grid.resolution - trained) < 1e-3 * trained:
        return
    problem = f"the checkpoint was trained at {trained:g}°, and the grid is {grid}"
    if grid.resolution < trained:
        raise InputError(f"{problem}; {interpolate.format(trained)} to interpolate the data")
    regardless = (insist or interpolate).format(grid.resolution)
    raise InputError(f"{problem}; use finer data, or {regardless} to go on regardless")
