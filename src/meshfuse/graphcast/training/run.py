"""A training run: its folder, its steps, and resuming it."""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from meshfuse.distributed.world import World, first_problem, sum_gradients, team, wait_for_all
from meshfuse.files import write_atomically
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.config import Architecture, Task
from meshfuse.graphcast.data.locations import local_paths
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.running import Runtime, check_resolution
from meshfuse.graphcast.splitting import count_graph_ranks
from meshfuse.graphcast.statistics import Statistics, stored_files
from meshfuse.graphcast.training.estimation import estimate_statistics
from meshfuse.graphcast.training.folder import Folder
from meshfuse.graphcast.training.holdout import shared_frames
from meshfuse.graphcast.training.recipe import SAVED_STATISTICS, TRAINED_ON, changes, write_recipe
from meshfuse.graphcast.training.samples import Batch, Samples
from meshfuse.graphcast.training.settings import Settings, TrainingSettings
from meshfuse.graphcast.training.state import State
from meshfuse.graphcast.training.validation import validate
from meshfuse.graphcast.transfer import Transfer, read_ahead
from meshfuse.graphcast.variables import Frame

Record = dict[str, Any]

BETAS = (0.9, 0.95)
# So much of the data is read before the first step, to find NaNs early. The rest is checked later.
_CHECKED_BYTES = 2 << 30
_CHECKED_SAMPLES = 64


def learning_rate(step: int, training: TrainingSettings) -> float:
    """For `step` from zero: a linear rise, then half a cosine down to zero."""
    warmup = training.warmup_steps
    if step < warmup:
        return training.learning_rate * (step + 1) / warmup
    progress = (step - warmup) / (training.steps - warmup)
    return training.learning_rate * (1 + math.cos(math.pi * progress)) / 2


def _check_some(samples: Samples) -> None:
    first = samples.read([0])
    size = sum(field.nbytes for frame in first.history + first.truth for field in frame.values())
    for position in samples.spread(min(_CHECKED_BYTES // size, _CHECKED_SAMPLES))[1:]:
        samples.read([position])


class _DivergedError(InputError):
    def __init__(self, step: int, what: str) -> None:
        super().__init__(
            f"training has diverged at step {step}: {what} is not finite. "
            "Start again with a lower learning_rate"
        )


class Run:
    """Making it reads and checks everything, and resumes if the folder holds a state.

    Each team of ranks splits one graph and takes its share of every batch. Rank 0 writes.
    """

    def __init__(
        self, settings: Settings, world: World | None = None, *, overwrite: bool = False
    ) -> None:
        self.settings, self.training = settings, settings.training
        self.world = world = world or World()
        training = self.training
        size = count_graph_ranks(world.size, training.batch_size, training.graph_ranks, "the batch")
        self.teams = world.size // size
        self.share = slice(world.rank // size, None, self.teams)  # of a list of samples
        self.folder = Folder(settings.output, overwrite)
        if world.rank == 0:
            self.folder.require_idle()
        self.folder.protect(self._inputs())
        first = self._first_checkpoint()
        given = Statistics.load(settings.data.statistics) if settings.data.statistics else None
        everything = self._open_data(first.task)
        domain = self.samples.data.domain
        if settings.data.resolution is None:
            check_resolution(first, domain.grid, "set data.resolution to {:g}")
        self.recipe = write_recipe(training, first, given, everything, self.samples)
        state = self._resumable_state(everything)
        self.has_other_samples = bool(state and state.recipe[TRAINED_ON] != self.recipe[TRAINED_ON])
        start = state.checkpoint if state else first
        self.statistics = Statistics.load(self.folder.stats) if state else self._statistics(given)
        self.recipe[SAVED_STATISTICS] = self.statistics.fingerprint()
        for samples in filter(None, (self.samples, self.held_out)):
            samples.data.check_against(self.statistics)
        _check_some(self.samples)
        if self.held_out:
            for positions in self._validation_batches()[self.share]:
                self.held_out.read(positions)

        dtype = getattr(torch, training.dtype)
        self.runtime = Runtime(
            dtype, training.max_memory, training.compile, world=team(world, size)
        )
        sizes = {"batch": training.batch_size // self.teams, "training_steps": training.rollout}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(training.seed)
            start = replace(start, resolution=domain.grid.resolution)
            self.model = self.runtime.build(start, self.statistics, domain, **sizes)
        self.model.check_rollout(training.rollout)
        self.criterion = self.runtime.compiled(self.model.criterion(training.loss_weights))
        self.optimiser = self._optimiser()
        self.transfer = Transfer(self.runtime.device)
        self.log: list[Record] = state.log if state else []
        if state:
            state.restore(self.model, self.optimiser)
        wait_for_all(world)  # to have looked into the folder, before anything is written there

    def _inputs(self) -> list[Path]:
        settings, validation = self.settings, self.settings.validation
        files = [*settings.data.files, *((validation and validation.files) or [])]
        if settings.data.statistics:
            files += stored_files(settings.data.statistics).values()
        return local_paths([*files, *filter(None, [settings.checkpoint])])

    def _first_checkpoint(self) -> Checkpoint:
        settings = self.settings
        if settings.checkpoint:
            return Checkpoint.load(settings.checkpoint)
        return Checkpoint(settings.model or Architecture(), settings.task or Task())

    def _open_data(self, task: Task) -> Samples:
        """Returns the training data's samples, before the validation's are taken out."""
        source, validation = self.settings.data, self.settings.validation
        options = source.model_dump(include={"resolution", "precipitation_window"})
        options["skip_padding"] = True
        data = Data(source.files, task, **options)
        self.samples = everything = Samples(data, self.training.rollout, source.period, "training")
        self.held_out = None
        if validation is not None:
            other = Data(validation.files, task, **options) if validation.files else data
            if not other.domain.grid.matches(data.domain.grid):
                grids = f"{other.domain.grid} and {data.domain.grid}"
                raise InputError(
                    f"the validation and training data are on different grids, {grids}"
                )
            ours, theirs = data.domain.masks, other.domain.masks
            alike = {n for n in ours.keys() & theirs.keys() if torch.equal(ours[n], theirs[n])}
            if moved := sorted({*ours, *theirs} - alike):
                raise InputError(
                    f"{listed(moved)} has NaN at other points in {other.inputs} than in "
                    f"{data.inputs}; give the validation and training data the same mask"
                )
            self.held_out = Samples(other, self.training.rollout, validation.period, "validation")
            self.samples = everything.without(shared_frames(data, self.held_out))
        return everything

    def _validation_batches(self) -> list[list[int]]:
        validation, samples = self.settings.validation, self.held_out
        return [[at] for at in samples.spread(validation.samples)] if validation and samples else []

    def _statistics(self, given: Statistics | None) -> Statistics:
        """For a run that starts at its first step."""
        self.folder.require_unused()
        if given is None and self.settings.checkpoint:
            raise InputError(
                f"fine-tuning {str(self.settings.checkpoint)!r} needs the statistics that it was "
                "trained with, since its weights mean nothing with others; set data.statistics "
                "to their folder"
            )
        statistics = given or estimate_statistics(self.samples)
        self.folder.check_statistics(statistics, self._inputs())
        return statistics

    def _state(self, everything: Samples) -> State:
        state = State.load(self.folder.state)
        self.recipe[SAVED_STATISTICS] = Statistics.load(self.folder.stats).fingerprint()
        before = dict(state.recipe)
        if before.get("the statistics", "computed") != "computed":  # the folder holds a copy
            before.setdefault(SAVED_STATISTICS, before["the statistics"])
        if changed := changes(before, self.recipe, everything, self.held_out is not None):
            raise InputError(
                f"{str(self.folder.state)!r} is of another run, since this would change "
                f"{listed(changed, 4)}. Choose another output, or give --overwrite to start again"
            )
        if state.step > self.training.steps:
            raise InputError(
                f"the run in {str(self.folder.path)!r} has taken {state.step} steps, more than "
                "training.steps; raise that, or give --overwrite to start again"
            )
        return state

    def _resumable_state(self, everything: Samples) -> State | None:
        """None if there is none, or if it cannot be resumed and may be overwritten."""
        if not self.folder.state.exists():
            return None
        try:
            return self._state(everything)
        except InputError:
            if not self.folder.overwrite:
                raise
            return None

    def _optimiser(self) -> torch.optim.AdamW:
        parameters = list(self.model.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        decay, on_gpu = self.training.weight_decay, self.runtime.device.type == "cuda"
        return torch.optim.AdamW(groups, betas=BETAS, weight_decay=decay, fused=on_gpu)

    def _prefetched(
        self, files: ThreadPoolExecutor, samples: Samples, batches: Iterable[list[int]]
    ) -> Iterator[Batch]:
        def move(frame: Frame) -> Frame:
            return self.transfer.upload(self.model.own_rows(frame))

        return read_ahead(files, lambda at: samples.read(at, move), batches)

    def _next(self, batches: Iterator[Batch]) -> Batch:
        """Bad data on any rank stops all, once the weights, which are good, have been saved."""
        try:
            batch, problem = next(batches), None
        except InputError as error:
            problem = str(error)
        if problem := first_problem(self.world, problem):
            if self.log:
                self.save()
            wait_for_all(self.world)
            raise InputError(problem)
        return batch

    def _step(self, batches: Iterator[Batch]) -> Record:
        training, step = self.training, len(self.log)
        losses = []
        for _ in range(training.accumulate):
            loss = self.model.loss(*self._next(batches), self.criterion) / (
                training.accumulate * self.teams
            )
            loss.backward()
            losses.append(loss.detach())
        sum_gradients(self.world, self.model.parameters())
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), training.clip).item()
        total = self.world.sum(torch.stack(losses).sum()).item()
        rate = learning_rate(step, training)
        if not math.isfinite(norm + total):
            raise _DivergedError(step + 1, "the loss or its gradient")
        for group in self.optimiser.param_groups:
            group["lr"] = rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        return {"step": step + 1, "loss": total, "learning_rate": rate, "gradient_norm": norm}

    def save(self) -> None:
        """The state first: the other files follow from it."""
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise _DivergedError(len(self.log), "a weight")
        if self.world.rank:
            return
        state = State.of(self.model, self.optimiser, self.recipe, self.log)
        state.save(self.folder.state)
        state.checkpoint.save(self.folder.checkpoint)
        write_atomically(self.folder.log, "".join(f"{json.dumps(r)}\n" for r in self.log))

    def _steps(self, files: ThreadPoolExecutor) -> Iterator[Record]:
        training, validation = self.training, self.settings.validation
        first, last = (step * training.accumulate for step in (len(self.log), training.steps))
        size = training.batch_size
        draws = (self.samples.shuffled(training.seed, at * size, size) for at in range(first, last))
        batches = self._prefetched(files, self.samples, (draw[self.share] for draw in draws))
        while len(self.log) < training.steps:
            self.log.append(record := self._step(batches))
            step, is_last = len(self.log), len(self.log) == training.steps
            if validation and self.held_out and (is_last or step % validation.every == 0):
                everyones = self._validation_batches()
                own = self._prefetched(files, self.held_out, everyones[self.share])
                record |= validate(self.model, self.criterion, own, len(everyones), self.world)
                if not math.isfinite(record["validation_loss"]):
                    raise _DivergedError(step, "the validation's loss")
            if step % training.save_every == 0 and not is_last:
                self.save()
            yield record

    def steps(self) -> Iterator[Record]:
        """Take the remaining steps, and yield each one's record."""
        with nullcontext() if self.world.rank else self.folder.claimed():
            if self.world.rank == 0 and not self.log:
                self.folder.begin(self.statistics)
            with self.runtime.settings(), ThreadPoolExecutor(1) as files:
                yield from self._steps(files)
            self.save()
