"""Compile time and run time as the boundaries multiply, and the solver's own right-hand side."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from meshfuse.arrays import Doubles
from meshfuse.bench import boundaries
from meshfuse.bench.cases import COLD_COMPILE, Case, Needs
from meshfuse.bench.cold import with_empty_caches
from meshfuse.bench.comparing import CUDA_GRAPHS, beside_stock
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.bench.timing import copy_bandwidth
from meshfuse.diagnostics.explain import explain
from meshfuse.diagnostics.measure import wall_seconds
from meshfuse.distributed.world import best_device

ELEMENTS = 48_000
NEIGHBOURS = (1, 26)
CELLS = (20, 43)  # a side: 48,000 and 477,042 tetrahedra
# The vortex is nearly steady, so the terms of its rate cancel, and more so on a finer mesh. On the
# larger one, stock is 9e-13 from eager. That is `compare`'s whole allowance for float64.
SOLVER_TOLERANCE = 1e-11
_VARIANTS = {"stock": "inductor", "ours": "meshfuse", "batched": "meshfuse"}


def graph_growth(elements: int, _job: Job) -> Result:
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
    return Result(cells, figures, None)


def run_time(elements: int, neighbours: int, options: dict[str, bool], job: Job) -> Result:
    arguments = boundaries.arguments(elements, neighbours, best_device().type)
    return beside_stock(job, boundaries.right_hand_side, arguments, options=options)


def _rippled(points: Doubles) -> Doubles:
    """It bends every element of the box."""
    return points + 0.03 * np.sin(2 * np.pi * np.roll(points, 1, 1) + 1)


def _with_a_wavy_floor(points: Doubles) -> Doubles:
    """It bends only the elements of the box's lowest twentieth, as a round wall does."""
    return points + np.maximum(1 - 20 * points[:, 2:], 0) * (_rippled(points) - points) / 2


def solver(cells: int, motion: Callable[[Doubles], Doubles] | None, job: Job) -> Result:
    """The floor reads the state and the geometry once, and writes the rate.

    A `motion` curves the mesh, with elements of order two.
    """
    from meshfuse import dg
    from meshfuse.dg.cases import vortex
    from meshfuse.dg.mesh import mapped
    from meshfuse.dg.reference import reference

    mesh, device = dg.box(cells, 3), best_device()
    gas, exact = vortex(mesh)
    mesh = mesh if motion is None else mapped(mesh, 2, motion)
    space = dg.Discretisation(mesh, 3, gas, default=dg.FarField(exact), device=device)
    time = space.points.new_zeros(())
    state = exact(space.points, time)
    result = beside_stock(job, space.rate, (state, time))
    geometry = len(mesh.elements) * 8 * (9 + 4 * 4 + 4)  # metric; normals and scales; neighbours
    if mesh.curves is not None:  # for each sample, a metric and a Jacobian, or a normal
        element = reference(3, 3)
        geometry += len(mesh.curves.elements) * 8 * 10 * len(element.from_samples)
        geometry += len(mesh.curves.face_slots()) * 8 * 4 * len(element.from_face_samples)
    floor = 1e3 * (2 * state.nbytes + geometry) / copy_bandwidth(device)
    ours = result.figures["meshfuse"]["milliseconds"]
    figures = {"ns_a_node": 1e6 * ours / state[0].numel(), "over_floor": ours / floor}
    result.figures.update(figures)
    result.cells.update({name.replace("_", " "): f"{value:.2f}" for name, value in figures.items()})
    accurate = result.figures["accurate"] = result.figures["meshfuse"]["error"] <= SOLVER_TOLERANCE
    return replace(result, accurate=accurate)


def _first_call(elements: int, neighbours: int, variant: str) -> float:
    arguments: Any = (
        *boundaries.arguments(elements, neighbours, best_device().type),
        variant == "batched",
    )
    boundaries.right_hand_side(*arguments)  # starting CUDA is no part of compiling
    torch.compile(boundaries.right_hand_side)  # nor is importing the compiler
    compiled = torch.compile(boundaries.right_hand_side, backend=_VARIANTS[variant])
    return wall_seconds(partial(compiled, *arguments), best_device())


def cold_compile(elements: int, neighbours: int, variant: str, job: Job) -> Result:
    seconds = with_empty_caches(_first_call, elements, neighbours, variant)
    return Result({"s": f"{seconds:.1f}"}, {"seconds": seconds, "at_once": job.at_once}, None)


def cases() -> list[Case]:
    rows = [Case("calls for each extra neighbour", partial(graph_growth, ELEMENTS))]
    for suffix, options in (("", {}), (", CUDA graphs", CUDA_GRAPHS)):
        for count in NEIGHBOURS:
            measure = partial(run_time, ELEMENTS, count, options)
            rows.append(Case(f"{count} neighbours{suffix}", measure))
    needs = Needs(modules=("meshio", "modepy", "scipy"), extra="dg")
    for shape, motion in (
        ("", None),
        ("curved, ", _rippled),
        ("curved wall, ", _with_a_wavy_floor),
    ):
        for cells in CELLS:
            name = f"Euler, {shape}{6 * cells**3:,}"
            rows.append(Case(name, partial(solver, cells, motion), needs))
    for variant in _VARIANTS:
        for count in NEIGHBOURS:
            measure = partial(cold_compile, ELEMENTS, count, variant)
            rows.append(Case(f"cold compile, {variant}, {count}", measure, slots=COLD_COMPILE))
    return rows
