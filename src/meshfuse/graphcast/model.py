"""GraphCast: the backbone, and around it everything that knows of weather."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshfuse.distributed.world import World
from meshfuse.graphcast.backbone import Backbone, Embeddings
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.data.reader import as_timestamp
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.forcings import Times, compute_forcings
from meshfuse.graphcast.geometry.graphs import build_graphs
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.layout import Domain, Layout
from meshfuse.graphcast.loss import WeightedLoss, area_shares
from meshfuse.graphcast.normalisation import Constants, Normalisation
from meshfuse.graphcast.recomputation import recomputed
from meshfuse.graphcast.schedule import Schedule, Scheduled
from meshfuse.graphcast.splitting import band, split_graphs
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.variables import COMPUTED, Frame
from meshfuse.graphcast.weights import export_weights, import_weights


class GraphCast(nn.Module):
    """A checkpoint's model on one domain. A checkpoint without weights gives random ones.

    `dtype` is what the backbone computes in. The parameters, the frames and the normalisation stay
    in float32, so do not cast the module to half precision.

    In a `world` of several ranks, each predicts the latitudes `rows` and takes those or whole
    frames. The loss and its gradients are then shares, which add up over the ranks.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        statistics: Statistics,
        domain: Domain,
        *,
        dtype: torch.dtype | None = None,
        schedule: Schedule | None = None,
        world: World | None = None,
    ) -> None:
        super().__init__()
        self.task, self.domain, self.compute_dtype = checkpoint.task, domain, dtype
        latitudes, ranks = len(domain.grid.lat), world.size if world else 1
        self.rows = band(latitudes, world.rank if world else 0, ranks)
        self._own_grid = Grid(domain.grid.lat[self.rows], domain.grid.lon)
        self.layout = Layout(self.task, replace(domain, grid=self._own_grid))
        statics = {n: domain.statics[n] for n in self.task.variables if n in domain.statics}
        statics = self.own_rows(statics)
        self.layout.check(statics, list(statics), "the domain")
        self.statics = Constants(statics)
        masks = self.own_rows(dict(domain.masks))
        self.normalisation = Normalisation(self.task, statistics, domain.upper_air, masks)
        sizes = (self.layout.inputs, self.layout.outputs, checkpoint.architecture)
        with torch.device("meta" if checkpoint.weights else "cpu"):
            backbone = Backbone(*sizes)
        unread = import_weights(backbone, checkpoint.weights) if checkpoint.weights else {}
        resolution = checkpoint.resolution if checkpoint.weights else domain.grid.resolution
        masked = tuple(sorted({*checkpoint.masked, *masks}))
        self._origin = replace(checkpoint, weights=unread, resolution=resolution, masked=masked)
        graphs, halos = build_graphs(domain.grid, checkpoint.architecture), None
        if world and ranks > 1:
            graphs, halos = split_graphs(graphs, latitudes, world)
        self.network = Scheduled(backbone, graphs, schedule or Schedule(), halos)
        self.input_names = sorted(set(self.task.inputs) - set(domain.statics))
        self.forcing_names = sorted(set(self.task.forcings) - set(domain.statics))

    @property
    def backbone(self) -> Backbone:
        return self.network.backbone

    @property
    def _like(self) -> Tensor:
        """A tensor with the device and the dtype of frames."""
        return next(self.normalisation.buffers())

    def own_rows(self, frame: Frame) -> Frame:
        """This rank's latitudes of each variable that has them all."""
        whole = len(self.domain.grid.lat)
        if len(self._own_grid.lat) == whole:
            return frame
        return {
            name: values[:, :, self.rows].contiguous() if values.shape[2:3] == (whole,) else values
            for name, values in frame.items()
        }

    def checkpoint(self) -> Checkpoint:
        """With the weights as they are now."""
        return replace(self._origin, weights=export_weights(self.backbone, self._origin.weights))

    def criterion(self, weights: Mapping[str, float] | None = None) -> WeightedLoss:
        """The loss of one step. `weights` replace those of the variables that they name."""
        scales = self.normalisation.output_scales()
        areas = {name: area_shares(self.domain, name, self.rows) for name in self.task.targets}
        return WeightedLoss(self.task, areas, self.domain.upper_air, scales, weights or {})

    def _encode(self, frames: Sequence[Frame]) -> Tensor:
        normalised = [self.normalisation.normalise(frame) for frame in frames]
        statics = self.normalisation.normalise(self.statics())
        return self.layout.stack(normalised, statics, self.compute_dtype or self._like.dtype)

    def forward(
        self, history: Sequence[Frame], forcings: Frame, embeddings: Embeddings | None = None
    ) -> Frame:
        """The targets one step on, from every input in `history` and every forcing at that time."""
        y = self.network(self._encode([*history, forcings]), embeddings)
        return self.normalisation.restore(self.layout.unstack(y), history[-1])

    def complete(self, frame: Frame, time: Times, names: Sequence[str], what: str) -> Frame:
        """`names` alone and on the model's device, with the clock and the sun where they lack."""
        like, absent = self._like, [name for name in names if name not in frame]
        frame = {
            **self.own_rows(frame),
            **compute_forcings(absent, time, self._own_grid, like.device),
        }
        self.layout.check(frame, names, what)
        if odd := [name for name in names if len(frame[name]) not in (1, len(time))]:
            raise InputError(f"{listed(odd)} in {what} must have a batch of {len(time)}")
        return {name: frame[name].to(like) for name in names}

    def check_rollout(self, steps: int) -> None:
        """Refuse a rollout whose later steps would lack an input."""
        renewed = {*self.task.targets, *self.task.forcings, *COMPUTED}
        if steps > 1 and (stale := [name for name in self.input_names if name not in renewed]):
            raise InputError(
                f"the model can take one step only: it needs {listed(stale)} as input, "
                "which it neither predicts nor has as a forcing"
            )

    def rollout(
        self, history: Sequence[Frame], time: Any, steps: int, forcings: Iterable[Frame] = ()
    ) -> Iterator[Frame]:
        """Yield the targets of each step. Gradients flow through all steps, if they are on.

        `time` is that of the newest frame of `history`: one, or one for each member of the batch.
        `forcings` has a frame for each step, of those that are not to be computed.
        """
        if len(history) != self.task.history:
            raise InputError(f"the model needs {self.task.history} frames, got {len(history)}")
        self.check_rollout(steps)
        batch = max((len(values) for frame in history for values in frame.values()), default=1)
        given = time if isinstance(time, list | tuple) or np.ndim(time) else [time]
        times = np.array([as_timestamp(one) for one in given], "datetime64[s]")
        times = times.repeat(batch) if len(times) == 1 else times
        frames: deque[Frame] = deque(maxlen=len(history))
        for at, frame in enumerate(history, 1 - len(history)):
            when = times + at * self.task.step
            frames.append(self.complete(frame, when, self.input_names, "the history"))
        return self._steps(frames, times, steps, chain(forcings, repeat({})))

    def _step(self, frames: list[Frame]) -> Frame:
        return self(tuple(frames[:-1]), frames[-1], None)

    def _steps(
        self, frames: deque[Frame], times: Times, steps: int, given: Iterator[Frame]
    ) -> Iterator[Frame]:
        embeddings = self.network.embed(self.compute_dtype or self._like.dtype)
        for step in range(1, steps + 1):
            when = times + step * self.task.step
            forcings = self.complete(next(given), when, self.forcing_names, f"step {step}")
            if self.network.schedule.recompute_steps and torch.is_grad_enabled() and step < steps:
                inputs, parameters = [*frames, forcings], [*self.parameters()]
                prediction = recomputed(self._step, inputs, self.layout.targets, parameters)
            else:
                prediction = self(tuple(frames), forcings, embeddings)
            if step < steps:
                frames.append(
                    self.complete(forcings | prediction, when, self.input_names, "a step")
                )
            yield prediction

    def loss(
        self,
        history: Sequence[Frame],
        time: Any,
        truth: Sequence[Frame],
        criterion: nn.Module | None = None,
    ) -> Tensor:
        """The mean loss over the steps of `truth`, whose frames may also hold forcings."""
        criterion = criterion or self.criterion()
        if not truth:
            raise InputError("the loss needs at least one true frame")
        truth = [self.own_rows(frame) for frame in truth]
        for frame in truth:
            self.layout.check(frame, self.layout.targets, "the truth")
        like = self._like
        predictions = self.rollout(history, time, len(truth), truth)
        losses = [
            criterion(prediction, {name: frame[name].to(like) for name in prediction})[0]
            for prediction, frame in zip(predictions, truth, strict=True)
        ]
        return torch.stack(losses).mean()
