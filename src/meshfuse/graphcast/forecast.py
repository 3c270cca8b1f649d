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

from meshfuse.distributed.world import gather, team
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.config import require_whole
from meshfuse.graphcast.data.reader import Data, as_timestamp
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.output import Contents, Write, check_format, open_output, wants_zarr
from meshfuse.graphcast.plot import check_plot, save_plot
from meshfuse.graphcast.running import Runtime, check_resolution
from meshfuse.graphcast.splitting import count_graph_ranks
from meshfuse.graphcast.statistics import Statistics, stored_files
from meshfuse.graphcast.transfer import Transfer, read_ahead
from meshfuse.graphcast.variables import Frame
from meshfuse.outputs import check_distinct, check_output, figure_objection, protect_inputs, stamp

MAX_LEAD_HOURS = 2_000_000  # xarray keeps lead times in 64-bit nanoseconds
_UNWRITTEN_STEPS = 2  # which the history holds anyway


class Forecast:
    """Making it reads and checks everything; `run` computes.

    The output's batch has an entry for each start and member, with the members running fastest.
    Entries go one at a time through each team of `graph_ranks` ranks.
    """

    def __init__(
        self,
        checkpoint: Path,
        statistics: Path,
        inputs: Sequence[Path],
        steps: int,
        output: Path,
        runtime: Runtime,
        *,
        starts: Sequence[object] = (),
        resolution: float | None = None,
        any_resolution: bool = False,
        precipitation_window: str | None = None,
        overwrite: bool = False,
        plot: Path | None = None,
        graph_ranks: int | None = None,
    ) -> None:
        self.steps, self.output, self.plot, self.world = steps, output, plot, runtime.world
        sources = [checkpoint, *inputs, *stored_files(statistics).values()]
        if self.world.rank == 0:
            check_distinct(output, plot)
            for path in filter(None, [output, plot]):
                protect_inputs(path, sources)
            check_format(output)
            if plot is not None:
                check_plot(plot)

        stored, climate = Checkpoint.load(checkpoint), Statistics.load(statistics)
        self.task = stored.task
        require_whole("the number of steps", steps, 1, MAX_LEAD_HOURS // self.task.step_hours)
        self.data = data = Data(
            inputs, self.task, resolution=resolution, precipitation_window=precipitation_window
        )
        asked = list(dict.fromkeys(map(as_timestamp, starts)))
        self.members = list(range(data.members)) * max(len(asked), 1)
        self.starts = [time for time in asked for _ in range(data.members)]
        self.starts = self.starts or list(map(data.first_start, self.members))
        if not any_resolution:
            check_resolution(
                stored, data.domain.grid, "give --resolution {:g}", "give --any-resolution"
            )
        numbers = list(map(data.member_number, self.members))
        weights = stored.checksum()
        self.contents = Contents(self.task, data.domain, self.starts, numbers, steps, weights)
        self._plot_stamp = stamp("graphcast forecast", weights, self.starts[0].isoformat())
        if self.world.rank == 0:
            objection = self.contents.objection
            check_output(output, objection, overwrite=overwrite, folder=wants_zarr(output))
            if plot is not None:
                voucher = output if self.contents.is_in_first_release(output) else None
                check_output(plot, figure_objection(self._plot_stamp, voucher), overwrite=overwrite)

        count = len(self.starts)
        size = count_graph_ranks(self.world.size, count, graph_ranks, "the ensemble")
        self.runtime = runtime = replace(runtime, world=team(self.world, size))
        self.entries = range(self.world.rank // size, count, self.world.size // size)
        data.check_against(climate)
        self._first_history = self._check_data()
        self.model = runtime.build(stored, climate, data.domain)
        self.transfer = Transfer(runtime.device)
        self.model.check_rollout(steps)

    def _times(self, entry: int) -> list[pd.Timestamp]:
        return [self.starts[entry] + step * self.task.step for step in range(1, self.steps + 1)]

    def _check_data(self) -> list[list[Frame]]:
        """Read all that the forecast will. Returns the first entry's history, to be popped."""
        for entry in reversed(self.entries):
            member = self.members[entry]
            history, _ = self.data.history(self.starts[entry], member)
            self.data.require_times(self.task.forcings, self._times(entry), member)
            for time in self._times(entry):
                self.data.frame(time, self.task.forcings, member)
        return [history]

    def _forcings(self, files: ThreadPoolExecutor, entry: int) -> Iterator[Frame]:
        """Each is asked for a step early, and so is never queued behind the newest write."""

        def read(time: pd.Timestamp) -> Frame:
            frame = self.data.frame(time, self.task.forcings, self.members[entry])
            return self.transfer.upload(self.model.own_rows(frame))

        return read_ahead(files, read, self._times(entry))

    def _collect(self, write: Any, entry: int, step: int, arrival: Callable[[], Frame]) -> None:
        """The teams are at consecutive entries."""
        frames, size = [arrival()], self.runtime.world.size
        if self.world.size > 1:
            bands = {name: gather(self.world, frames[0][name]) for name in sorted(frames[0])}
            frames = [
                {name: torch.cat(parts[first : first + size], 2) for name, parts in bands.items()}
                for first in range(0, 0 if self.world.rank else self.world.size, size)
            ]
        for offset, frame in enumerate(frames):
            self._save(write, entry + offset, step, frame)

    def _save(self, write: Write, entry: int, step: int, frame: Frame) -> None:
        if broken := [name for name, values in frame.items() if not values.sum().isfinite()]:
            raise InputError(
                f"the forecast has diverged: step {step + 1} of {listed(broken, 3)} is not finite"
            )
        write(entry, step, frame)
        if self.plot is not None and (entry, step + 1) == (0, self.steps):
            title = f"{self.starts[0]:%Y-%m-%d %H:%M} UTC + {self.steps * self.task.step_hours} h"
            save_plot(self.plot, frame, self.task, self.data.domain, title, self._plot_stamp)

    def _rollout(self, files: ThreadPoolExecutor, entry: int) -> Iterator[Frame]:
        start = self.starts[entry]
        if self._first_history:
            history = self._first_history.pop()
        else:
            history, _ = files.submit(self.data.history, start, self.members[entry]).result()
        return self.model.rollout(history, start, self.steps, self._forcings(files, entry))

    def run(self, on_step: Callable[[], None] = lambda: None) -> None:
        writes: deque[Future[None]] = deque()
        with (
            self.runtime.settings(),
            torch.no_grad(),
            nullcontext() if self.world.rank else open_output(self.output, self.contents) as write,
            ThreadPoolExecutor(1) as files,
        ):
            for entry in self.entries:
                for step, frame in enumerate(self._rollout(files, entry)):
                    arrival = self.transfer.download(frame)
                    del frame  # or it would outlive its entry's rollout
                    writes.append(files.submit(self._collect, write, entry, step, arrival))
                    is_last = (entry, step + 1) == (self.entries[-1], self.steps)
                    while len(writes) > (0 if is_last else _UNWRITTEN_STEPS):
                        writes.popleft().result()
                        on_step()
