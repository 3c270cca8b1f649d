"""`meshfuse.compare`, as a case of the harness runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from meshfuse import internals
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result, compared
from meshfuse.diagnostics.calling import tensors_of
from meshfuse.diagnostics.compare import Method, compile_both, first_step, measure_variants

CUDA_GRAPHS = {"triton.cudagraphs": True}


def beside_stock(
    job: Job,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    layers: int | None = None,
    reference: torch.dtype = torch.float64,
    peers: Mapping[str, Callable[..., Any]] | None = None,
    budget: float = 1,
) -> Result:
    """Measure `function` eagerly and under both compilers, in the caller's autocast and grad mode.

    `reference` is the widest dtype to check against: name float32 where float64 is known not to
    fit. `peers` compute the same function with other people's kernels. The `budget` of
    memory is for ours alone.
    """
    kwargs, peers = kwargs or {}, peers or {}
    variants = compile_both(function, job.options | dict(options or {}))
    for peer in peers.values():  # whose own kernels compile at their first launch
        job.when_memory_allows(partial(first_step, peer, args, kwargs))
    first_steps = {n: partial(first_step, variant, args, kwargs) for n, variant in variants.items()}
    first_steps["ours"] = internals.memory_budget(budget)(first_steps["ours"])
    seconds = job.prepare(first_steps, tensors_of((args, kwargs)))
    method = Method(reference, float32_without_autocast=True, needs_reference=job.at_once > 1)
    measured = measure_variants(function, variants | dict(peers), args, kwargs, method)
    job.profile(measured.steps, measured.device)
    comparison = replace(
        measured.comparison,
        stock=replace(measured.comparison.stock, compile_seconds=seconds["stock"]),
        meshfuse=replace(measured.comparison.meshfuse, compile_seconds=seconds["ours"]),
    )
    return compared(comparison, layers, measured.peers)
