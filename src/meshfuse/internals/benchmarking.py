"""The private settings and hooks of PyTorch's compiler that the benchmark harness uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any


class _Compiled(BaseException):
    """Ends a step when its graph is compiled. No `except Exception` on the way can catch it."""


def eager_backward_compilation() -> AbstractContextManager[Any]:
    """Compile each backward graph with its forward graph, and not at the first backward pass."""
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


def tracing_autograd() -> AbstractContextManager[Any]:
    """Let Dynamo trace a call of `torch.autograd.grad`, which otherwise breaks the graph."""
    from torch._dynamo import config

    return config.patch(trace_autograd_ops=True)


def compile_without_running(step: Callable[[], Any]) -> None:
    """Call `step`, and stop it just before its first Inductor graph would run.

    Dynamo has stored the compiled code by then, so the next call runs it. Compiling thus needs no
    memory for activations. The graphs after a graph break are left to that next call.
    """
    from torch._inductor.output_code import CompiledFxGraph

    def stop(*_: Any) -> None:
        raise _Compiled

    graph_class: Any = CompiledFxGraph
    run, graph_class.__call__ = graph_class.__call__, stop
    try:
        with suppress(_Compiled):
            step()
    finally:
        graph_class.__call__ = run


@contextmanager
def autotuning_within(guard: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter `guard()` around every timing by which Inductor chooses between GPU kernels."""
    from torch._inductor.runtime.benchmarking import benchmarker

    unguarded = benchmarker.benchmark_gpu

    def guarded(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return unguarded(*args, **kwargs)

    vars(benchmarker)["benchmark_gpu"] = guarded
    try:
        yield
    finally:
        del vars(benchmarker)["benchmark_gpu"]
