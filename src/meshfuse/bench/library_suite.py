"""Training steps of other people's models, under bfloat16 autocast."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.bench import libraries
from meshfuse.bench.cases import Case, Needs
from meshfuse.bench.job import Job
from meshfuse.bench.libraries import Model
from meshfuse.bench.results import Result, gibibytes
from meshfuse.bench.transformer import MARIAN
from meshfuse.diagnostics.calling import tensors_of
from meshfuse.diagnostics.compare import compile_both
from meshfuse.diagnostics.explain import explain
from meshfuse.diagnostics.measure import (
    extra_bytes,
    is_accurate,
    median_milliseconds,
    relative_errors,
)


class Workload(NamedTuple):
    name: str
    needs: str  # the module that has it
    build: Callable[[], Model]
    sizes: tuple[int, ...]  # which the steps take in turn


SECONDS = 1.0  # a round of timing
_words = partial(libraries.transformer, length=128)
_CONVOLUTIONS = dict.fromkeys(
    ("GCNConv", "GENConv", "ResGatedGraphConv"), (256, 256)
) | dict.fromkeys(("GATConv", "GATv2Conv", "TransformerConv"), (256, 64, 4))
WORKLOADS = [
    Workload(
        "MeshGraphNet",
        "physicsnemo",
        partial(libraries.meshgraphnet, 128, 15),
        (200_000, 196_003, 203_517, 199_110),
    ),
    Workload("GraphCastNet", "physicsnemo", partial(libraries.graphcastnet, 512, 16, 5, 181), (1,)),
    Workload("GNNProcessor", "anemoi", partial(libraries.anemoi_processor, 512, 8), (40_962,)),
    Workload("GNN mappers", "anemoi", partial(libraries.anemoi_mapper, 512), (40_962,)),
    Workload(
        "GraphTransformerProcessor",
        "anemoi",
        partial(libraries.anemoi_transformer, 512, 8, 8),
        (40_962,),
    ),
    Workload(
        "MessagePassing", "torch_geometric", partial(libraries.message_passing, 256), (200_000,)
    ),
    Workload("EdgeConv", "torch_geometric", partial(libraries.edge_conv, 256), (200_000,)),
    Workload("GINEConv", "torch_geometric", partial(libraries.gine_conv, 256), (200_000,)),
    *(
        Workload(name, "torch_geometric", partial(libraries.convolution, name, *sizes), (200_000,))
        for name, sizes in _CONVOLUTIONS.items()
    ),
    Workload("PNAConv", "torch_geometric", partial(libraries.pna_conv, 128), (200_000,)),
    Workload("Marian", "transformers", partial(_words, "MarianMTModel", **MARIAN), (8192,)),
    Workload("BERT", "transformers", partial(_words, "BertForMaskedLM"), (8192,)),
    Workload("T5", "transformers", partial(_words, "T5ForConditionalGeneration"), (8192,)),
    Workload("GPT-2", "transformers", partial(_words, "GPT2LMHeadModel"), (8192,)),
]


def measure(workload: Workload, device: torch.device, job: Job) -> Result:
    """Judged against float32, since float64 does not fit."""
    torch.manual_seed(0)
    model, inputs = workload.build()
    parameters = [p for p in model.to(device).parameters() if p.requires_grad]
    batches = [tuple(value.to(device) for value in inputs(size)) for size in workload.sizes]
    casting = partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)

    def step(function: Any, batch: tuple[Any, ...], is_cast: bool = True) -> list[Tensor]:
        with casting(enabled=is_cast):
            out = function(*batch)
        grads = torch.autograd.grad(out, parameters, out.detach(), materialize_grads=True)
        return [out.detach(), *grads]

    def on_every_batch(function: Any) -> None:
        for batch in batches:
            step(function, batch)

    with casting():
        report = job.when_memory_allows(lambda: explain(model, batches[0], options=job.options))
    compiled = compile_both(model, job.options)
    first_steps = {name: partial(on_every_batch, variant) for name, variant in compiled.items()}
    job.prepare(first_steps, tensors_of(batches))
    variants = {"eager": model, **compiled}
    exact = step(model, batches[-1], is_cast=False)
    eager, ours = (
        relative_errors(step(variants[n], batches[-1]), exact) for n in ("eager", "ours")
    )
    del exact

    def in_turn(function: Any) -> Callable[[], Any]:
        coming = itertools.cycle(batches)
        return lambda: step(function, next(coming))

    steps = [in_turn(function) for function in variants.values()]
    times = dict(zip(variants, median_milliseconds(steps, device, SECONDS), strict=True))
    peaks = {n: extra_bytes(partial(step, variants[n], batches[0]), device) for n in variants}
    job.profile(dict(zip(variants, steps, strict=True)), device)
    speed = times["stock"] / times["ours"]
    cells = {f"{name} ms": f"{time:.1f}" for name, time in times.items()}
    cells["speed"] = f"{speed:.2f}x"
    cells |= {f"{name} GiB": gibibytes(peaks[name]) for name in ("stock", "ours")}
    figures = {
        "milliseconds": times,
        "speedup": speed,
        "extra_bytes": peaks,
        "applied": report.applied,
    }
    return Result(cells, figures, is_accurate(eager, ours, torch.finfo(torch.bfloat16).eps))


def cases() -> list[Case]:
    device = torch.device("cuda")
    return [
        Case(each.name, partial(measure, each, device), Needs(modules=(each.needs,)))
        for each in WORKLOADS
    ]
