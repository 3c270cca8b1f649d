"""Forecasts from files to a file.

The main thread only computes. Beside it one thread reads the next entry's input, one collects each
step from the GPU and from the other ranks, and one waits for the disk and records whole entries.
They all leave the files themselves to a fourth, since HDF5 allows no more than one.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from meshfuse import __version__
from meshfuse.distributed.world import from_first, gather, team
from meshfuse.files import PathLike
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.config import require_choice, require_whole
from meshfuse.graphcast.data.locations import local_paths
from meshfuse.graphcast.data.reader import Data, as_timestamp
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.feeding import Feed, list_entries
from meshfuse.graphcast.plot import check_plot, save_plot
from meshfuse.graphcast.running import Runtime, check_resolution
from meshfuse.graphcast.splitting import count_forecast_ranks
from meshfuse.graphcast.statistics import Statistics, stored_files
from meshfuse.graphcast.transfer import Transfer, read_ahead
from meshfuse.graphcast.variables import Frame
from meshfuse.graphcast.writing.attributes import describe
from meshfuse.graphcast.writing.contents import Contents
from meshfuse.graphcast.writing.draft import Draft
from meshfuse.graphcast.writing.formats import check_format, wants_zarr
from meshfuse.graphcast.writing.layouts import LAYOUTS
from meshfuse.graphcast.writing.selection import Selection
from meshfuse.outputs import check_distinct, check_output, figure_objection, protect_inputs, stamp

MAX_LEAD_HOURS = 2_000_000  # xarray keeps lead times in 64-bit nanoseconds
# The steps that wait to be written take no more memory than two whole ones, which the history
# holds anyway. Of small ones, this many outlast any wait for the files.
_UNWRITTEN_STEPS = 16


class Forecast:
    """Making it checks everything, and finds what an earlier run has finished; `run` computes.

    There is an entry for each start and member, with the members running fastest. In each round,
    every team of `graph_ranks` ranks forecasts one entry, and rank 0 writes them all.
    """

    def __init__(
        self,
        checkpoint: Path,
        statistics: Path,
        inputs: Sequence[PathLike],
        steps: int,
        output: Path,
        runtime: Runtime,
        *,
        starts: Sequence[object] = (),
        selection: Selection | None = None,
        layout: str = "graphcast",
        resolution: float | None = None,
        any_resolution: bool = False,
        precipitation_window: str | None = None,
        overwrite: bool = False,
        plot: Path | None = None,
        graph_ranks: int | None = None,
    ) -> None:
        self.output, self.plot, self.world = output, plot, runtime.world
        require_choice("the layout", layout, *LAYOUTS)
        if self.world.rank == 0:
            self._check_paths(
                [checkpoint, *local_paths(inputs), *stored_files(statistics).values()]
            )

        stored, climate = Checkpoint.load(checkpoint), Statistics.load(statistics)
        self.task = stored.task
        require_whole("the number of steps", steps, 1, MAX_LEAD_HOURS // self.task.step_hours)
        self.data = data = Data(
            inputs,
            self.task,
            resolution=resolution,
            precipitation_window=precipitation_window,
            masked=stored.masked,
        )
        if filled := sorted({*stored.masked} & {*self.task.inputs} - {*data.domain.masks}):
            raise InputError(
                f"the model was trained with a mask on {listed(filled)}, which has none in "
                f"{data.inputs}; set the masked points to NaN, as in the training data"
            )
        self.entries = list_entries(data, list(dict.fromkeys(map(as_timestamp, starts))))
        if not any_resolution:
            check_resolution(
                stored, data.domain.grid, "give --resolution {:g}", "give --any-resolution"
            )
        self.contents = self._contents(selection or Selection(), steps, stored.checksum(), layout)
        self.steps = self.contents.steps[-1]
        self._feed = Feed(data, self.steps)
        self._feed.require_times(self.entries)
        settings = self._settings(stored, climate, runtime.dtype)
        pending = from_first(self.world, partial(self._look_at_outputs, settings, overwrite))

        size = count_forecast_ranks(self.world.size, len(self.entries), graph_ranks)
        self.runtime = runtime = replace(runtime, world=team(self.world, size))
        teams, self._team = self.world.size // size, self.world.rank // size
        self.resumed = len(self.entries) - len(pending)
        self.rounds = [pending[first : first + teams] for first in range(0, len(pending), teams)]
        self._own = [self.entries[entry] for entry in pending[self._team :: teams]]
        data.check_against(climate)
        self._feed.check_values(self._own)
        self.model = runtime.build(stored, climate, data.domain)
        self.transfer = Transfer(runtime.device)
        self.model.check_rollout(self.steps)
        self._levels = [self.task.levels.index(level) for level in self.contents.task.levels]

    def _check_paths(self, sources: list[Path]) -> None:
        check_distinct(self.output, self.plot)
        for path in filter(None, [self.output, self.plot]):
            protect_inputs(path, sources)
        check_format(self.output)
        if self.plot is not None:
            check_plot(self.plot)

    def _contents(self, selection: Selection, steps: int, weights: str, layout: str) -> Contents:
        domain = self.data.domain
        task = selection.narrow(self.task, domain.upper_air)
        descriptions = {name: describe(name, *self.data.description(name)) for name in task.targets}
        starts, _, numbers = zip(*self.entries, strict=True)
        written = selection.steps(steps)
        return Contents(task, domain, starts, numbers, written, weights, layout, descriptions)

    def _settings(
        self, checkpoint: Checkpoint, statistics: Statistics, dtype: torch.dtype
    ) -> dict[str, str]:
        """What a run must share with the one that it goes on from, named for a message."""
        contents = self.contents
        settings = {
            "the model": (contents.weights, checkpoint.architecture, checkpoint.task),
            "the statistics": statistics.fingerprint(),
            "the grid": str(contents.domain.grid),
            "the starts": [start.isoformat() for start in contents.starts],
            "the members": contents.members,
            "the steps": list(contents.steps),
            "the variables": contents.task.targets,
            "the levels": contents.task.levels,
            "the layout": contents.layout,
            "the dtype": dtype,
            "the version of meshfuse": __version__,
        }
        return {key: stamp("graphcast forecast", value) for key, value in settings.items()}

    @property
    def _plot_stamp(self) -> str:
        return stamp("graphcast forecast", self.contents.weights, self.entries[0].start.isoformat())

    def _look_at_outputs(self, settings: dict[str, str], overwrite: bool) -> list[int]:
        """On rank 0. Returns the places in `entries` of those that are still to be forecast."""
        output, contents = self.output, self.contents
        check_output(output, contents.objection, overwrite=overwrite, folder=wants_zarr(output))
        if self.plot is not None:
            voucher = output if contents.is_in_first_release(output) else None
            check_output(
                self.plot, figure_objection(self._plot_stamp, voucher), overwrite=overwrite
            )
        self._draft = Draft(output, contents, settings, overwrite)
        self._draft.keep_unchanged(lambda entry: self._feed.checksum(self.entries[entry]))
        return [entry for entry in range(len(self.entries)) if entry not in self._draft.finished]

    def _written_steps(self, files: Executor, reader: Executor) -> Iterator[Frame]:
        """What is written of each of this team's entries, still on the model's device."""
        model, contents = self.model, self.contents
        histories = read_ahead(reader, partial(self._feed.history, files), self._own)
        levels = torch.tensor(self._levels, device=self.runtime.device)
        narrowed = contents.domain.upper_air if len(levels) < len(self.task.levels) else ()

        def move(frame: Frame) -> Frame:
            return self.transfer.upload(model.own_rows(frame))

        for entry in self._own:
            forcings = self._feed.forcings(files, entry, move)
            frames = model.rollout(next(histories), entry.start, self.steps, forcings)
            for step, frame in enumerate(frames, 1):
                if step in contents.steps:
                    yield {
                        name: frame[name].index_select(1, levels)
                        if name in narrowed
                        else frame[name]
                        for name in contents.task.targets
                    }
                del frame  # or it would outlive its entry's rollout

    def _gathered(self, frame: Frame) -> list[Frame]:
        """On rank 0, each team's frame from its ranks' bands of latitude; elsewhere, none."""
        if self.world.size == 1:
            return [frame]
        size = self.runtime.world.size
        bands = {name: gather(self.world, values) for name, values in frame.items()}
        return [
            {name: torch.cat(parts[first : first + size], 2) for name, parts in bands.items()}
            for first in range(0, 0 if self.world.rank else self.world.size, size)
        ]

    def _require_finite(self, frame: Frame, entry: int, lead: int) -> None:
        def is_finite(name: str, values: torch.Tensor) -> bool:
            if (mask := self.data.domain.masks.get(name)) is not None:
                values = values.masked_fill(mask[:, self._levels] if mask.shape[1] > 1 else mask, 0)
            return bool(values.sum().isfinite())

        if broken := [name for name, values in frame.items() if not is_finite(name, values)]:
            raise InputError(
                f"the forecast from {self.entries[entry].start} has diverged: step "
                f"{self.contents.steps[lead]} of {listed(broken, 3)} is not finite"
            )

    def _collect(
        self,
        files: Executor,
        recorder: Executor,
        entries: list[int],
        lead: int,
        arrival: Callable[[], Frame],
    ) -> list[Future[None]]:
        """Write one step of a round's entries. Returns the recording of those that are whole."""

        def record(entry: int, paths: list[Path]) -> None:
            self._draft.record(entry, paths, self._feed.checksum(self.entries[entry], files))

        recordings = []
        for entry, frame in zip(entries, self._gathered(arrival()), strict=False):
            self._require_finite(frame, entry, lead)
            if (paths := files.submit(self._draft.write, entry, lead, frame).result()) is not None:
                recordings.append(recorder.submit(record, entry, paths))
        return recordings

    def _unwritten_steps(self) -> int:
        """How many may wait."""
        whole = self.model.layout.outputs
        upper_air, task = self.contents.domain.upper_air, self.contents.task
        written = sum(len(task.levels) if name in upper_air else 1 for name in task.targets)
        return min(2 * whole // written, _UNWRITTEN_STEPS)

    def _compute(self, on_step: Callable[[], None]) -> None:
        writes: deque[Future[list[Future[None]]]] = deque()
        recordings: deque[Future[None]] = deque()

        def wait(most: int) -> None:
            while len(writes) > most:
                recordings.extend(writes.popleft().result())
                on_step()
            while recordings and (recordings[0].done() or not most):
                recordings.popleft().result()

        # A team without an entry in the last round still takes part in gathering it.
        nothing = {name: torch.empty(0, 0, 0, 0) for name in self.contents.task.targets}
        most = self._unwritten_steps()
        # They end in the reverse order, so even after an error each whole entry is recorded.
        with (
            ThreadPoolExecutor(1) as files,
            ThreadPoolExecutor(1) as reader,
            ThreadPoolExecutor(1) as recorder,
            ThreadPoolExecutor(1) as collector,
        ):
            frames = self._written_steps(files, reader)
            for entries in self.rounds:
                for lead in range(len(self.contents.steps)):
                    is_idle = self._team >= len(entries)
                    arrival = nothing.copy if is_idle else self.transfer.download(next(frames))
                    step = (files, recorder, entries, lead, arrival)
                    writes.append(collector.submit(self._collect, *step))
                    wait(most)
            wait(0)

    def _draw(self, plot: Path) -> None:
        """From the file, since an earlier run may have made the first entry."""
        contents, hours = self.contents, self.steps * self.task.step_hours
        frame = self._draft.read(0, len(contents.steps) - 1)
        title = f"{self.entries[0].start:%Y-%m-%d %H:%M} UTC + {hours} h"
        save_plot(plot, frame, contents.task, contents.domain, title, self._plot_stamp)

    def run(self, on_step: Callable[[], None] = lambda: None) -> None:
        """`on_step` is called once for each round and written step."""
        with self.runtime.settings(), torch.no_grad(), ExitStack() as output:
            if self.world.rank == 0:
                output.enter_context(self._draft.opened())
            self._compute(on_step)
            if self.plot is not None and self.world.rank == 0:
                self._draw(self.plot)
