"""The suites of message passing on a multimesh: `processor`, `layers` and `cpu`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from meshfuse.bench import cold
from meshfuse.bench.cases import Case
from meshfuse.bench.comparing import CUDA_GRAPHS, beside_stock
from meshfuse.bench.icosahedron import multimesh
from meshfuse.bench.job import Job
from meshfuse.bench.models import (
    Convolution,
    FeedForward,
    Interaction,
    Isomorphism,
    Layer,
    Processor,
)
from meshfuse.bench.results import Result


@dataclass(frozen=True)
class Workload:
    """A model, a graph and a precision."""

    name: str
    width: int = 512
    layers: int = 4
    level: int = 6
    layer: Layer = Interaction
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False  # to bfloat16
    training: bool = True
    edges: Literal["sorted", "shuffled", "hub"] = "sorted"
    cuda_graphs: bool = False
    budget: float = 1  # the `activation_memory_budget` of ours; stock keeps its default
    cold_compile: bool = False  # whether to time a first compilation too, in a process of its own

    def build(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """The model and its arguments: the same random numbers each time."""
        torch.manual_seed(0)
        mesh = multimesh(self.level)
        senders, receivers = torch.tensor(mesh.senders), torch.tensor(mesh.receivers)
        if self.edges == "shuffled":
            order = torch.randperm(len(senders))
            senders, receivers = senders[order], receivers[order]
        elif self.edges == "hub":  # one node receives a tenth of the edges
            receivers[::10] = 0
        x, e = (
            torch.randn(rows, self.width, device=self.device, dtype=self.dtype)
            for rows in (len(mesh.vertices), len(senders))
        )
        model = Processor(self.width, self.layers, self.layer).to(self.device, self.dtype)
        features = (tensor.requires_grad_(self.training) for tensor in (x, e))
        return model, (*features, senders.to(self.device), receivers.to(self.device))

    @contextmanager
    def modes(self) -> Iterator[None]:
        autocast = torch.autocast(self.device, torch.bfloat16, self.autocast, cache_enabled=False)
        with torch.set_grad_enabled(self.training), autocast:
            yield

    def measure(self, job: Job) -> Result:
        model, arguments = self.build()
        options = CUDA_GRAPHS if self.cuda_graphs else {}
        with self.modes():
            return beside_stock(
                job, model, arguments, options=options, layers=self.layers, budget=self.budget
            )


def _with_inference(workload: Workload) -> list[Workload]:
    inference = replace(workload, name=f"{workload.name}, inference", training=False)
    return [inference, replace(workload, name=f"{workload.name}, training")]


def _cases(*workloads: Workload) -> list[Case]:
    steps = [Case(workload.name, workload.measure) for workload in workloads]
    return steps + [cold.case(each.name, each) for each in workloads if each.cold_compile]


def processor() -> list[Case]:
    return _cases(
        *_with_inference(Workload("bfloat16", cold_compile=True)),
        *_with_inference(Workload("autocast", dtype=torch.float32, autocast=True)),
        Workload("budget of 0.2, training", budget=0.2),
        Workload("shuffled edges, training", edges="shuffled"),
        Workload("width 128, training", width=128),
        Workload("width 128, CUDA graphs", width=128, cuda_graphs=True),
        Workload("width 384, training", width=384),
    )


def layers() -> list[Case]:
    """Where there is little to gain: other layers and precisions, small meshes, uneven degrees."""
    return _cases(
        Workload("float32", width=256, dtype=torch.float32),
        Workload("hub node", width=256, edges="hub"),
        Workload("small mesh", width=128, level=4),
        Workload("medium mesh", width=256, level=5),
        Workload("convolution", layer=Convolution),
        Workload("convolution, float32", layer=Convolution, dtype=torch.float32),
        Workload("GINE", layer=Isomorphism),
        Workload("feed-forward", layer=FeedForward),
    )


def cpu() -> list[Case]:
    return _cases(
        Workload(
            "float32, training", width=256, layers=2, level=4, device="cpu", dtype=torch.float32
        )
    )
