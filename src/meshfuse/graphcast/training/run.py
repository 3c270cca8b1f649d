"""A training run: its folder, its steps, and resuming it."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from meshfuse.distributed.world import World, first_problem, sum_gradients, team, wait_for_all
from meshfuse.files import check_writable, write_atomically
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.config import Architecture, Task
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.errors import InputError, InputWarning, listed
from meshfuse.graphcast.running import Runtime, check_resolution
from meshfuse.graphcast.splitting import count_graph_ranks
from meshfuse.graphcast.statistics import Statistics, read_statistic, stored_files
from meshfuse.graphcast.training.estimation import estimate_statistics
from meshfuse.graphcast.training.samples import Batch, Samples
from meshfuse.graphcast.training.settings import Settings, TrainingSettings
from meshfuse.graphcast.training.state import State
from meshfuse.graphcast.training.validation import validate
from meshfuse.graphcast.transfer import Transfer, read_ahead
from meshfuse.graphcast.variables import Frame

Record = dict[str, Any]

BETAS = (0.9, 0.95)
# What a resumed run may change.
_FREE_SETTINGS = {"steps", "save_every", "max_memory", "compile", "graph_ranks"}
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


def _check_some(samples: Samples) -> Frame:
    """Returns one of the frames."""
    first = samples.read([0])
    size = sum(field.nbytes for frame in first.history + first.truth for field in frame.values())
    for position in samples.spread(min(_CHECKED_BYTES // size, _CHECKED_SAMPLES))[1:]:
        samples.read([position])
    return first.history[-1]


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

    def __init__(self, settings: Settings, world: World | None = None) -> None:
        self.settings, self.training, self.folder = settings, settings.training, settings.output
        self.world = world = world or World()
        training = self.training
        size = count_graph_ranks(world.size, training.batch_size, training.graph_ranks, "the batch")
        self.teams = world.size // size
        self.share = slice(world.rank // size, None, self.teams)  # of a list of samples
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"the output {str(self.folder)!r} is a file, and must be a folder")
        self.state_path, self.checkpoint_path = (
            self.folder / "state.npz",
            self.folder / "checkpoint.npz",
        )
        self.log_path = self.folder / "log.jsonl"
        state = State.load(self.state_path) if self.state_path.exists() else None
        if state is None and (
            old := next(filter(Path.exists, (self.checkpoint_path, self.log_path)), None)
        ):
            raise InputError(f"{str(old)!r} would be lost; choose another output")
        first = self._first_checkpoint()
        given = Statistics.load(settings.data.statistics) if settings.data.statistics else None
        start = state.checkpoint if state else first
        self._open_data(start.task)
        domain = self.samples.data.domain
        check_resolution(start, domain.grid, settings.data.resolution is not None)
        self.recipe = self._recipe(first, given)
        if state:
            self._check_recipe(state)
        latest = _check_some(self.samples)
        if self.held_out:
            for positions in self._validation_batches()[self.share]:
                self.held_out.read(positions)

        self.statistics = self._statistics(given, is_resumed=state is not None)
        self.statistics.warn_if_far(latest | dict(domain.statics), start.task.levels)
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

    def _first_checkpoint(self) -> Checkpoint:
        settings = self.settings
        if settings.checkpoint:
            return Checkpoint.load(settings.checkpoint)
        return Checkpoint(settings.model or Architecture(), settings.task or Task())

    def _open_data(self, task: Task) -> None:
        source, validation = self.settings.data, self.settings.validation
        data = Data(source.files, task, resolution=source.resolution)
        excluded = validation.period if validation and not validation.files else None
        self.samples = Samples(data, self.training.rollout, source.period, "training", excluded)
        self.held_out = None
        if validation is not None:
            other = data
            if validation.files:
                other = Data(validation.files, task, resolution=source.resolution)
            if not other.domain.grid.matches(data.domain.grid):
                grids = f"{other.domain.grid} and {data.domain.grid}"
                raise InputError(
                    f"the validation and training data are on different grids, {grids}"
                )
            self.held_out = Samples(other, self.training.rollout, validation.period, "validation")

    def _validation_batches(self) -> list[list[int]]:
        validation, samples = self.settings.validation, self.held_out
        return [[at] for at in samples.spread(validation.samples)] if validation and samples else []

    def _statistics(self, given: Statistics | None, is_resumed: bool) -> Statistics:
        folder = self.folder / "stats"
        if is_resumed:
            return Statistics.load(folder)
        if given is None and self.settings.checkpoint:
            message = "data.statistics is not set, so these are not the checkpoint's statistics"
            warnings.warn(message, InputWarning, stacklevel=2)
        statistics = given or estimate_statistics(self.samples)
        for kind, path in stored_files(folder).items():
            if path.exists() and not read_statistic(path).equals(getattr(statistics, kind)):
                raise InputError(f"{str(path)!r} would be lost; choose another output")
        return statistics

    def _recipe(self, first: Checkpoint, statistics: Statistics | None) -> dict[str, Any]:
        tables = {
            "training": self.training.model_dump(exclude=_FREE_SETTINGS),
            "model": asdict(first.architecture),
            "task": asdict(first.task),
        }
        recipe = {
            f"{name}.{k}": value for name, table in tables.items() for k, value in table.items()
        }
        weights = hashlib.sha256(
            b"".join(first.weights[k].tobytes() for k in sorted(first.weights))
        )
        recipe["the first weights"] = weights.hexdigest()[:16] if first.weights else "random"
        recipe["the statistics"] = statistics.fingerprint() if statistics else "computed"
        recipe["the grid"] = str(self.samples.data.domain.grid)
        recipe["the samples"] = f"{len(self.samples)} ({self.samples.fingerprint()})"
        return json.loads(json.dumps(recipe))

    def _check_recipe(self, state: State) -> None:
        changes = [
            f"{key} from {before} to {self.recipe[key]}"
            for key, before in state.recipe.items()
            if self.recipe.get(key, before) != before
        ]
        if state.step > self.training.steps:
            raise InputError(f"the run has taken {state.step} steps, more than training.steps")
        if changes:
            raise InputError(
                f"{str(self.state_path)!r} is of another run, since this would change "
                f"{listed(changes, 4)}. Choose another output, or delete that folder"
            )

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
        state.save(self.state_path)
        state.checkpoint.save(self.checkpoint_path)
        write_atomically(self.log_path, "".join(f"{json.dumps(r)}\n" for r in self.log))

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
        if self.world.rank == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            check_writable(self.state_path)
            if not self.log:
                self.statistics.save(self.folder / "stats")
        with self.runtime.settings(), ThreadPoolExecutor(1) as files:
            yield from self._steps(files)
        self.save()
