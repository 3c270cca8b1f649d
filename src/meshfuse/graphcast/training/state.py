"""The training state: one `.npz`, from which a run goes on to the same weights.

version            FORMAT_VERSION
step               optimiser steps taken
recipe             JSON: what the run was started with
log                JSON: a record for each step
checkpoint:KEY     a checkpoint's keys
exp_avg:NAME       AdamW's moments, named and laid out as that checkpoint's weights
exp_avg_sq:NAME
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from meshfuse.archives import Arrays, write_archive
from meshfuse.graphcast.archives import prefixed, read_archive, section
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.model import GraphCast
from meshfuse.graphcast.weights import from_stored, named_parameters, to_stored

FORMAT_VERSION = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class State:
    step: int
    recipe: dict[str, Any]
    log: list[dict[str, Any]]
    checkpoint: Checkpoint
    moments: dict[str, Arrays]

    @staticmethod
    def of(
        model: GraphCast,
        optimiser: torch.optim.Optimizer,
        recipe: dict[str, Any],
        log: list[dict[str, Any]],
    ) -> "State":
        parameters = named_parameters(model.backbone)
        held = {name: optimiser.state[p] for name, p in parameters.items() if p in optimiser.state}
        moments = {kind: {n: to_stored(s[kind]) for n, s in held.items()} for kind in _MOMENTS}
        return State(len(log), recipe, log, model.checkpoint(), moments)

    def restore(self, model: GraphCast, optimiser: torch.optim.Optimizer) -> None:
        """Give the moments to a new optimiser of a model that was made from `checkpoint`."""
        names = {id(p): name for name, p in named_parameters(model.backbone).items()}
        ordered = [names[id(p)] for group in optimiser.param_groups for p in group["params"]]
        state = {
            position: {"step": torch.tensor(float(self.step))}
            | {kind: from_stored(self.moments[kind][name]) for kind in _MOMENTS}
            for position, name in enumerate(ordered)
            if name in self.moments[_MOMENTS[0]]
        }
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"version": FORMAT_VERSION, "step": self.step}
        arrays |= {"recipe": json.dumps(self.recipe).encode(), "log": json.dumps(self.log).encode()}
        arrays |= prefixed("checkpoint", self.checkpoint.to_arrays())
        for kind in _MOMENTS:
            arrays |= prefixed(kind, self.moments[kind])
        write_archive(path, arrays)

    @staticmethod
    def load(path: Path) -> "State":
        arrays = read_archive(path)
        try:
            if (version := int(arrays["version"])) > FORMAT_VERSION:
                raise InputError(f"its format, version {version}, needs a newer meshfuse")
            recipe, log = (json.loads(arrays[key].item()) for key in ("recipe", "log"))
            checkpoint = Checkpoint.from_arrays(section(arrays, "checkpoint"))
            moments = {kind: section(arrays, kind) for kind in _MOMENTS}
            return State(int(arrays["step"]), recipe, log, checkpoint, moments)
        except KeyError as error:
            raise InputError(f"{str(path)!r} is no training state: it lacks {error}") from error
        except ValueError as error:
            raise InputError(f"cannot resume from {str(path)!r}: {error}") from error
