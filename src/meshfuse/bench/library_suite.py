"""Training steps of other people's models, under bfloat16 autocast."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse.bench import libraries
from meshfuse.bench.libraries import Model
from meshfuse.bench.results import Result, gibibytes
from meshfuse.bench.transformer import MARIAN
from meshfuse.compiler.explain import explain
from meshfuse.compiler.measure import (
    extra_bytes,
    is_accurate,
    median_milliseconds,
    relative_errors,
)


class Case(NamedTuple):
    name: str
    needs: str  # the module that has it
    build: Callable[[], Model]
    sizes: tuple[int, ...]  # which the steps take in turn


SECONDS = 1.0  # a round of timing
_words = partial(libraries.transformer, length=128)
CASES = [
    Case(
        "MeshGraphNet",
        "physicsnemo",
        partial(libraries.meshgraphnet, 128, 15),
        (200_000, 196_003, 203_517, 199_110),
    ),
    Case("GraphCastNet", "physicsnemo", partial(libraries.graphcastnet, 512, 16, 5, 181), (1,)),
    Case("GNNProcessor", "anemoi", partial(libraries.anemoi_processor, 512, 8), (40_962,)),
    Case("MessagePassing", "torch_geometric", partial(libraries.message_passing, 256), (200_000,)),
    Case("EdgeConv", "torch_geometric", partial(libraries.edge_conv, 256), (200_000,)),
    Case("GINEConv", "torch_geometric", partial(libraries.gine_conv, 256), (200_000,)),
    Case("Marian", "transformers", partial(_words, "MarianMTModel", **MARIAN), (8192,)),
    Case("BERT", "transformers", partial(_words, "BertForMaskedLM"), (8192,)),
    Case("T5", "transformers", partial(_words, "T5ForConditionalGeneration"), (8192,)),
    Case("GPT-2", "transformers", partial(_words, "GPT2LMHeadModel"), (8192,)),
]


def measure(case: Case, device: torch.device, options: dict[str, Any]) -> Result:
    """Judged against float32, since float64 does not fit."""
    torch.manual_seed(0)
    model, inputs = case.build()
    parameters = [p for p in model.to(device).parameters() if p.requires_grad]
    batches = [tuple(value.to(device) for value in inputs(size)) for size in case.sizes]
    casting = partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)

    def step(function: Any, batch: tuple[Any, ...], is_cast: bool = True) -> list[Tensor]:
        with casting(enabled=is_cast):
            out = function(*batch)
        grads = torch.autograd.grad(out, parameters, out.detach(), materialize_grads=True)
        return [out.detach(), *grads]

    with casting():
        fused = explain(model, batches[0], options=options).applied
    variants: dict[str, Any] = {"eager": model}
    for name, backend in (("stock", "inductor"), ("ours", "meshfuse")):
        variants[name] = torch.compile(model, backend=backend, options=options)
        for batch in batches:
            step(variants[name], batch)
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
    speed = times["stock"] / times["ours"]
    cells = {f"{name} ms": f"{time:.1f}" for name, time in times.items()}
    cells["speed"] = f"{speed:.2f}x"
    cells |= {f"{name} GiB": gibibytes(peaks[name]) for name in ("stock", "ours")}
    figures = {"milliseconds": times, "speedup": speed, "extra_bytes": peaks, "applied": fused}
    return Result(
        case.name, cells, figures, is_accurate(eager, ours, torch.finfo(torch.bfloat16).eps)
    )


def run(options: dict[str, Any]) -> Iterator[Result]:
    for case in CASES:
        if find_spec(case.needs) is None:
            yield Result(case.name, {"skipped": f"needs {case.needs}"}, {}, None)
            continue
        yield measure(case, torch.device("cuda"), options)
        torch.compiler.reset()
        torch.cuda.empty_cache()
