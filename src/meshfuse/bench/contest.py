"""One function beside eager and stock, timed without the host."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.bench.timing import device_milliseconds
from meshfuse.diagnostics.explain import explain
from meshfuse.diagnostics.measure import Step, is_accurate, relative_errors

Function = Callable[..., Tensor]


def _step(function: Function, operands: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """New leaves each time, since a CUDA graph cannot hold a leaf that another stream made."""
    leaves = [operand.detach().requires_grad_(operand.requires_grad) for operand in operands]
    out = function(*leaves)
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, trained, grad) if trained else ())]


def compiled_variants(function: Function, options: dict[str, Any]) -> dict[str, Function]:
    torch.compiler.reset()
    variants = {"eager": function}
    for name, backend in (("stock", "inductor"), ("ours", "meshfuse")):
        variants[name] = torch.compile(function, backend=backend, dynamic=False, options=options)
    return variants


def race(
    job: Job,
    variants: dict[str, Function],
    operands: Sequence[Tensor],
    grad: Tensor,
    bare: Step | None = None,
) -> tuple[dict[str, float], float, bool]:
    """Each variant's milliseconds, our largest error, and whether ours keeps the promise."""
    steps: dict[str, Step] = {n: partial(_step, f, operands, grad) for n, f in variants.items()}
    job.prepare({name: step for name, step in steps.items() if name != "eager"}, [*operands, grad])
    exact = _step(variants["eager"], [operand.double() for operand in operands], grad.double())
    eager, ours = (
        relative_errors(_step(variants[n], operands, grad), exact) for n in ("eager", "ours")
    )
    del exact
    steps |= {"bare": bare} if bare else {}
    times = dict(zip(steps, device_milliseconds([*steps.values()], grad.device), strict=True))
    job.profile(steps, grad.device)
    return times, max(ours), is_accurate(eager, ours, torch.finfo(grad.dtype).eps)


def contest(
    job: Job, function: Function, operands: Sequence[Tensor], bare: Step | None = None
) -> Result:
    """With the gradients of the operands that require one. `bare` is the product alone."""
    is_fused = bool(job.when_memory_allows(lambda: explain(function, operands)).applied)
    grad = job.when_memory_allows(lambda: torch.randn_like(function(*operands).detach()))
    variants = compiled_variants(function, job.options)
    times, error, accurate = race(job, variants, operands, grad, bare)

    speed = times["stock"] / times["ours"]
    cells = {f"{variant} µs": f"{1e3 * time:.1f}" for variant, time in times.items()}
    cells |= {"speed": f"{speed:.2f}x", "fused": "yes" if is_fused else "NO"}
    figures = {"milliseconds": times, "speedup": speed, "fused": is_fused, "error": error}
    return Result(cells, figures, accurate)


def geometric_mean(results: Sequence[Result]) -> Result:
    speeds = [result.figures["speedup"] for result in results]
    figures = {"speedup": statistics.geometric_mean(speeds), "worst": min(speeds)}
    cells = {"mean speed": f"{figures['speedup']:.2f}x", "worst": f"{figures['worst']:.2f}x"}
    return Result(cells, figures, None)
