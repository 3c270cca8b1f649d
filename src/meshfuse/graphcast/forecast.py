"""A forecast from files to a file.

One thread does all the reading and writing, beside the one that computes: HDF5 allows no more.
On several ranks these threads also bring each step to rank 0, which writes it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from meshfuse import __version__
from meshfuse.distributed.world import gather, team
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.config import require_whole
from meshfuse.graphcast.data.reader import Data, as_timestamp
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.output import Contents, Write, check_output, open_output
from meshfuse.graphcast.plot import check_plot, save_plot
from meshfuse.graphcast.running import Runtime, check_resolution
from meshfuse.graphcast.splitting import count_graph_ranks
from meshfuse.graphcast.statistics import Statistics, stored_files
from meshfuse.graphcast.transfer import Transfer, read_ahead
from meshfuse.graphcast.variables import Frame

MAX_LEAD_HOURS = 2_000_000  # xarray keeps lead times in 64-bit nanoseconds
_UNWRITTEN_STEPS = 2  # which the history holds anyway


def _is_within(path: Path, other: Path) -> bool:
    return other.resolve() in (path.resolve(), *path.resolve().parents)


class Forecast:
    """Making it reads and checks everything; `run` computes. Members go one at a time
    through each team of `graph_ranks` ranks."""

    def __init__(
        self,
        checkpoint: Path,
        statistics: Path,
        inputs: Sequence[Path],
        steps: int,
        output: Path,
        runtime: Runtime,
        *,
        start: object = None,
        resolution: float | None = None,
        plot: Path | None = None,
        graph_ranks: int | None = None,
    ) -> None:
        self.steps, self.output, self.plot, self.world = steps, output, plot, runtime.world
        if self.world.rank == 0:
            check_output(output)
            if plot is not None:
                check_plot(plot)
        sources = [checkpoint, *inputs, *stored_files(statistics).values(), *filter(None, [plot])]
        if clash := [p for p in sources if _is_within(p, output) or _is_within(output, p)]:
            raise InputError(f"the output would overwrite {str(clash[0])!r}")

        stored = Checkpoint.load(checkpoint)
        self.task = stored.task
        require_whole("the number of steps", steps, 1, MAX_LEAD_HOURS // self.task.step_hours)
        self.data = Data(inputs, self.task, resolution=resolution)
        self.starts = [
            self.data.first_start(member) if start is None else as_timestamp(start)
            for member in range(self.data.members)
        ]
        check_resolution(stored, self.data.domain.grid, resolution is not None)
        size = count_graph_ranks(self.world.size, self.data.members, graph_ranks, "the ensemble")
        self.runtime = runtime = replace(runtime, world=team(self.world, size))
        self.members = range(self.world.rank // size, self.data.members, self.world.size // size)
        self._first_history = self._check_data()
        climate = Statistics.load(statistics)
        self.model = runtime.build(stored, climate, self.data.domain)
        climate.warn_if_far(
            self._first_history[0][-1] | dict(self.data.domain.statics), self.task.levels
        )
        self.transfer = Transfer(runtime.device)
        self.model.check_rollout(steps)

    def _times(self, member: int) -> list[pd.Timestamp]:
        return [self.starts[member] + step * self.task.step for step in range(1, self.steps + 1)]

    def _check_data(self) -> list[list[Frame]]:
        """Read all that the forecast will. Returns the first member's history, to be popped."""
        for member in reversed(self.members):
            history, _ = self.data.history(self.starts[member], member)
            self.data.require_times(self.task.forcings, self._times(member), member)
            for time in self._times(member):
                self.data.frame(time, self.task.forcings, member)
        return [history]

    def _forcings(self, files: ThreadPoolExecutor, member: int) -> Iterator[Frame]:
        """Each is asked for a step early, and so is never queued behind the newest write."""

        def read(time: pd.Timestamp) -> Frame:
            frame = self.data.frame(time, self.task.forcings, member)
            return self.transfer.upload(self.model.own_rows(frame))

        return read_ahead(files, read, self._times(member))

    def _collect(self, write: Any, member: int, step: int, arrival: Callable[[], Frame]) -> None:
        """The teams are at consecutive members."""
        frames, size = [arrival()], self.runtime.world.size
        if self.world.size > 1:
            bands = {name: gather(self.world, frames[0][name]) for name in sorted(frames[0])}
            frames = [
                {name: torch.cat(parts[first : first + size], 2) for name, parts in bands.items()}
                for first in range(0, 0 if self.world.rank else self.world.size, size)
            ]
        for offset, frame in enumerate(frames):
            self._save(write, member + offset, step, frame)

    def _save(self, write: Write, member: int, step: int, frame: Frame) -> None:
        if broken := [name for name, values in frame.items() if not values.sum().isfinite()]:
            raise InputError(
                f"the forecast has diverged: step {step + 1} of {listed(broken, 3)} is not finite"
            )
        write(member, step, frame)
        if self.plot is not None and (member, step + 1) == (0, self.steps):
            title = f"{self.starts[0]:%Y-%m-%d %H:%M} UTC + {self.steps * self.task.step_hours} h"
            save_plot(self.plot, frame, self.task, self.data.domain, title)

    def _rollout(self, files: ThreadPoolExecutor, member: int) -> Iterator[Frame]:
        start = self.starts[member]
        if self._first_history:
            history = self._first_history.pop()
        else:
            history, _ = files.submit(self.data.history, start, member).result()
        return self.model.rollout(history, start, self.steps, self._forcings(files, member))

    def run(self, on_step: Callable[[], None] = lambda: None) -> None:
        attributes = {
            "source": f"GraphCast, run by meshfuse {__version__}",
            "forecast_reference_time": " ".join(dict.fromkeys(t.isoformat() for t in self.starts)),
        }
        contents = Contents(self.task, self.data.domain, self.data.members, self.steps, attributes)
        writes: deque[Future[None]] = deque()
        with (
            self.runtime.settings(),
            torch.no_grad(),
            nullcontext() if self.world.rank else open_output(self.output, contents) as write,
            ThreadPoolExecutor(1) as files,
        ):
            for member in self.members:
                for step, frame in enumerate(self._rollout(files, member)):
                    arrival = self.transfer.download(frame)
                    del frame  # or it would outlive its member's rollout
                    writes.append(files.submit(self._collect, write, member, step, arrival))
                    is_last = (member, step + 1) == (self.members[-1], self.steps)
                    while len(writes) > (0 if is_last else _UNWRITTEN_STEPS):
                        writes.popleft().result()
                        on_step()
