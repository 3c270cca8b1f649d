"""What is measured: a model, a graph and a precision; and the suites that group such cases."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from meshfuse.bench.icosahedron import multimesh
from meshfuse.bench.models import (
    Convolution,
    FeedForward,
    Interaction,
    Isomorphism,
    Layer,
    Processor,
)


@dataclass(frozen=True)
class Case:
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


def _with_inference(case: Case) -> list[Case]:
    inference = replace(case, name=f"{case.name}, inference", training=False)
    return [inference, replace(case, name=f"{case.name}, training")]


CASES: dict[str, list[Case]] = {
    "processor": [
        *_with_inference(Case("bfloat16", cold_compile=True)),
        *_with_inference(Case("autocast", dtype=torch.float32, autocast=True)),
        Case("shuffled edges, training", edges="shuffled"),
        Case("width 128, training", width=128),
        Case("width 128, CUDA graphs", width=128, cuda_graphs=True),
        Case("width 384, training", width=384),
    ],
    # Where there is little to gain: other layers and precisions, small meshes, uneven degrees.
    "layers": [
        Case("float32", width=256, dtype=torch.float32),
        Case("hub node", width=256, edges="hub"),
        Case("small mesh", width=128, level=4),
        Case("medium mesh", width=256, level=5),
        Case("convolution", layer=Convolution),
        Case("convolution, float32", layer=Convolution, dtype=torch.float32),
        Case("GINE", layer=Isomorphism),
        Case("feed-forward", layer=FeedForward),
    ],
    "cpu": [
        Case("float32, training", width=256, layers=2, level=4, device="cpu", dtype=torch.float32)
    ],
}
