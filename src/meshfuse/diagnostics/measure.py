"""Time, peak memory and error of one step of work."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from meshfuse import internals

Step = Callable[[], Any]

ROUNDS = 3
SECONDS_A_ROUND = 0.2
LONG_STEP = 1.0  # seconds; beside these, starting on an idle GPU costs nothing
# The error of a tensor with fewer elements is too noisy to judge alone.
POOL_BELOW = 1024


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_seconds(step: Step, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start


def _milliseconds(step: Step, device: torch.device, repeats: int) -> list[float]:
    if device.type != "cuda":
        return [1e3 * wall_seconds(step, device) for _ in range(repeats)]
    # Back to back, as in a training loop: the host's time counts where the GPU has to wait for it.
    stream = torch.cuda.current_stream(device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        step()
        mark.record(stream)
    synchronize(device)
    return [before.elapsed_time(after) for before, after in pairwise(marks)]


def median_milliseconds(
    steps: Sequence[Step],
    device: torch.device,
    seconds: float = SECONDS_A_ROUND,
    rounds: int = ROUNDS,
) -> list[float]:
    """The steps take turns of `seconds`, so that a change of clock speed touches them all."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, times in zip(steps, samples, strict=True):
            once = wall_seconds(step, device)
            repeats = min(max(round(seconds / once), 2), 200)
            times += [1e3 * once] if once > LONG_STEP else _milliseconds(step, device, repeats)
    return [statistics.median(times) for times in samples]


def extra_bytes(step: Step, device: torch.device) -> int:
    """The most memory that `step` holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    return max(accumulate(internals.cpu_allocations(step)), default=0)


def is_accurate(eager: Sequence[float], ours: Sequence[float], epsilon: float) -> bool:
    """The promise: each of our errors is at most twice eager's, plus epsilon."""
    return all(mine <= 2 * theirs + epsilon for theirs, mine in zip(eager, ours, strict=True))


def relative_errors(results: Sequence[Tensor], references: Sequence[Tensor]) -> list[float]:
    """Each tensor's relative L2 error (absolute, for a zero reference); the small ones pooled."""
    large: list[float] = []
    small: list[float] = []
    for result, reference in zip(results, references, strict=True):
        wide = torch.promote_types(reference.dtype, torch.float64)
        actual, exact = result.detach().to(wide), reference.detach().to(wide)
        agree = (actual == exact) | (actual.isnan() & exact.isnan())  # such as a mask's -inf
        distance = float((actual - exact).masked_fill_(agree, 0).norm())
        scale = float(exact.masked_fill(~exact.isfinite(), 0).norm())
        error = math.inf if math.isnan(distance) else distance / (scale or 1.0)
        (large if result.numel() >= POOL_BELOW else small).append(error)
    return large + ([math.hypot(*small) / math.sqrt(len(small))] if small else [])
