"""Cold compile time: the first step of a model, in a new process whose caches are empty."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from meshfuse.bench import memory
from meshfuse.bench.cases import COLD_COMPILE, Case
from meshfuse.bench.harness import environment
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result, skipped
from meshfuse.diagnostics.compare import first_step
from meshfuse.diagnostics.measure import wall_seconds

T = TypeVar("T")


class Workload(Protocol):
    def build(self) -> tuple[nn.Module, tuple[Tensor, ...]]: ...

    def modes(self) -> AbstractContextManager[None]: ...


def with_empty_caches(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, whose Inductor and Triton caches are empty."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        with (
            environment({name: str(Path(folder, name)) for name in names}),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            return process.submit(function, *arguments).result()


def _first_step_seconds(workload: Workload, backend: str) -> float:
    model, arguments = workload.build()
    step = partial(first_step, model, arguments, {})
    with workload.modes():
        step()  # starting CUDA and cuBLAS is no part of compiling
        memory.release()
        model.compile()  # nor is importing the compiler, which this does for both backends
        model.compile(backend=backend)
        return wall_seconds(step, arguments[0].device)


def measure(workload: Workload, job: Job) -> Result:
    if job.options:
        return skipped("a cold compile is timed with Inductor's defaults")
    stock, ours = (
        with_empty_caches(_first_step_seconds, workload, backend)
        for backend in ("inductor", "meshfuse")
    )
    cells = {"stock s": f"{stock:.1f}", "ours s": f"{ours:.1f}", "ratio": f"{ours / stock:.2f}"}
    figures = {"stock_seconds": stock, "meshfuse_seconds": ours, "at_once": job.at_once}
    return Result(cells, figures, None)


def case(name: str, workload: Workload) -> Case:
    return Case(f"cold compile, {name}", partial(measure, workload), slots=COLD_COMPILE)
