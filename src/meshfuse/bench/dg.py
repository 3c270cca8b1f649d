"""Compile time and run time as the boundaries multiply, and the solver's own right-hand side."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from meshfuse.bench import boundaries
from meshfuse.bench.cold import in_a_new_process
from meshfuse.bench.results import Result, compared
from meshfuse.bench.timing import copy_bandwidth
from meshfuse.compiler.compare import compare
from meshfuse.compiler.explain import explain
from meshfuse.compiler.measure import wall_seconds
from meshfuse.distributed.world import best_device

ELEMENTS = 48_000
NEIGHBOURS = (1, 26)
CELLS = (20, 43)  # a side: 48,000 and 477,042 tetrahedra
_VARIANTS = {"stock": "inductor", "ours": "meshfuse", "batched": "meshfuse"}


def graph_growth(elements: int) -> Result:
    few, many = (
        explain(
            boundaries.right_hand_side, boundaries.arguments(elements, count, best_device().type)
        )
        for count in NEIGHBOURS
    )
    extra = NEIGHBOURS[1] - NEIGHBOURS[0]
    figures = {
        "captured": (many.nodes_before - few.nodes_before) / extra,
        "rewritten": (many.nodes_after - few.nodes_after) / extra,
    }
    cells = {name: f"{value:.1f}" for name, value in figures.items()}
    return Result("calls for each extra neighbour", cells, figures, None)


def run_time(elements: int, neighbours: int, options: dict[str, bool]) -> Result:
    arguments = boundaries.arguments(elements, neighbours, best_device().type)
    measured = compare(boundaries.right_hand_side, arguments, options=options)
    in_graphs = ", CUDA graphs" * ("triton.cudagraphs" in options)
    return compared(f"{neighbours} neighbours{in_graphs}", measured)


def solver(cells: int, options: dict[str, bool]) -> Result:
    """The floor reads the state and the geometry once, and writes the rate."""
    from meshfuse import dg
    from meshfuse.dg.cases import vortex

    mesh, device = dg.box(cells, 3), best_device()
    gas, exact = vortex(mesh)
    space = dg.Discretisation(mesh, 3, gas, default=dg.FarField(exact), device=device)
    time = space.points.new_zeros(())
    state = exact(space.points, time)
    measured = compare(space.rate, (state, time), options=options)
    geometry = len(mesh.elements) * 8 * (9 + 4 * 4 + 4)  # metric; normals and scales; neighbours
    floor = 1e3 * (2 * state.nbytes + geometry) / copy_bandwidth(device)
    ours, result = (
        measured.meshfuse.milliseconds,
        compared(f"Euler, {len(mesh.elements):,}", measured),
    )
    figures = {"ns_a_node": 1e6 * ours / state[0].numel(), "over_floor": ours / floor}
    result.figures.update(figures)
    result.cells.update({name.replace("_", " "): f"{value:.2f}" for name, value in figures.items()})
    return result


def cold_compile(elements: int) -> Iterator[Result]:
    seconds: dict[tuple[str, int], float] = {}
    for variant in _VARIANTS:
        for count in NEIGHBOURS:
            seconds[variant, count] = took = in_a_new_process(__name__, elements, count, variant)
            ratio = took / seconds["stock", NEIGHBOURS[0]]
            cells = {"s": f"{took:.1f}", "of stock's at one": f"{ratio:.2f}"}
            figures = {"seconds": took, "ratio": ratio}
            yield Result(f"cold compile, {variant}, {count}", cells, figures, None)


def run(options: dict[str, Any]) -> Iterator[Result]:
    yield graph_growth(ELEMENTS)
    for own in (options, options | {"triton.cudagraphs": True}):
        yield from (run_time(ELEMENTS, count, own) for count in NEIGHBOURS)
    yield from (solver(cells, options) for cells in CELLS)
    yield from cold_compile(ELEMENTS)


def _first_call(elements: int, neighbours: int, variant: str) -> float:
    arguments: Any = (
        *boundaries.arguments(elements, neighbours, best_device().type),
        variant == "batched",
    )
    boundaries.right_hand_side(*arguments)  # starting CUDA is no part of compiling
    torch.compile(boundaries.right_hand_side)  # nor is importing the compiler
    compiled = torch.compile(boundaries.right_hand_side, backend=_VARIANTS[variant])
    return wall_seconds(partial(compiled, *arguments), best_device())


if __name__ == "__main__":
    print(_first_call(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
