"""The figures of docs/arraycontext.md.

python measure.py speed navier-stokes --cells 20 --backend stock
mpiexec -n 8 python -m mpi4py measure.py growth navier-stokes
"""

import argparse
import contextlib
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from arraycontext import flatten
from grudge import op
from operators import CASES, box, centres, discretise

from meshfuse import internals
from meshfuse.arraycontext import TorchArrayContext
from meshfuse.arraycontext.program import as_module, compile_trace, examples_of, shrink
from meshfuse.arraycontext.tracing import Trace


def stock(trace: Trace) -> Any:
    """What `torch.compile` does with a graph once it has captured it."""
    module = as_module(trace)
    return internals.compile_with_inductor(
        module, examples_of(module), {}, lambda *_: contextlib.nullcontext()
    )


def context_with(backend: Callable[[Trace], Any]) -> type:
    return type("Measured", (TorchArrayContext,), {"_backend": staticmethod(backend)})


def calls(graph: torch.fx.Graph) -> Counter[str]:
    return Counter(str(node.target) for node in graph.nodes if node.op.startswith("call"))


def seconds_per_call(
    rhs: Callable[..., Any], state: Any, device: torch.device, repeats: int
) -> float:
    times = []
    for _ in range(7):
        torch.accelerator.synchronize() if device.type != "cpu" else None
        start = time.perf_counter()
        for _ in range(repeats):
            rhs(0.1, state)
        torch.accelerator.synchronize() if device.type != "cpu" else None
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def speed(options: argparse.Namespace) -> None:
    actx = context_with({"meshfuse": compile_trace, "stock": stock}[options.backend])()
    mesh = box(options.cells)
    rhs, state = CASES[options.case](actx, discretise(actx, mesh, options.order))
    expected = actx.to_numpy(flatten(rhs(0.1, state), actx))
    compiled, start = actx.compile(rhs), time.perf_counter()
    result = actx.to_numpy(flatten(compiled(0.1, state), actx))
    first = time.perf_counter() - start
    error = abs(result - expected).max() / abs(expected).max()
    print(
        f"{options.case}, {mesh.nelements} elements, {options.backend} on {actx.device}: "
        f"{1e3 * seconds_per_call(compiled, state, actx.device, 20):.2f} ms, eager "
        f"{1e3 * seconds_per_call(rhs, state, actx.device, 1):.1f} ms, first call {first:.0f} s, "
        f"error {error:.1e}"
    )


class Measured(Exception):
    pass


def growth(options: argparse.Namespace) -> None:
    """Rank 0 keeps half of the box, and the other ranks share the face that it leaves open."""
    from mpi4py.MPI import COMM_WORLD as comm

    mesh = box(options.cells)
    x, y, z = centres(mesh)
    rank_in_face = np.argsort(np.argsort(np.floor(y * options.cells) + z)) / mesh.nelements
    owners = np.where(x < 0.5, 0, 1 + (rank_in_face**1.3 * (comm.size - 1)).astype(int))

    def backend(trace: Trace) -> NoReturn:
        if comm.rank == 0:
            traced, before = time.perf_counter() - start, calls(trace.graph).total()
            (shrink if options.quick else compile_trace)(trace)
            counts = calls(trace.graph)
            print(
                f"{options.case}, {len(op.connected_parts(dcoll))} neighbours: {before} nodes "
                f"traced in {traced:.1f} s, {counts.total()} after the rules; "
                f"{time.perf_counter() - start:.1f} s in all"
            )
        raise Measured

    actx = context_with(backend)(comm)
    dcoll = discretise(actx, mesh, options.order, comm, owners)
    rhs, state = CASES[options.case](actx, dcoll)
    start = time.perf_counter()
    with contextlib.suppress(Measured):
        actx.compile(rhs)(0.1, state)
    finished = comm.Ibarrier()
    while not finished.Test():  # a blocking call would spin, and take the processor from rank 0
        time.sleep(0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "growth"])
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--cells", type=int, default=8)
    parser.add_argument("--order", type=int, default=3)
    parser.add_argument("--backend", choices=["meshfuse", "stock"], default="meshfuse")
    parser.add_argument("--quick", action="store_true", help="count nodes, and generate no code")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    {"speed": speed, "growth": growth}[arguments.what](arguments)
