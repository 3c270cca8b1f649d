"""`meshfuse dg`. Its dependencies are an extra, so they are imported only when it runs."""

import json
import math
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meshfuse.cli.doctor import require_compiler
from meshfuse.cli.heap import keep_freed_memory
from meshfuse.cli.problems import on_ranks, reported
from meshfuse.cli.progress import progress
from meshfuse.extras import require_extra
from meshfuse.files import write_atomically
from meshfuse.outputs import check_output, locked

if TYPE_CHECKING:
    from meshfuse.dg.running import BaseRun
    from meshfuse.dg.series import Series

app = typer.Typer(help="Run the discontinuous Galerkin solver.", no_args_is_help=True)


_CLOSING = (
    "{elements:,} elements, {steps} steps to time {time:.6g}: {results}\n"
    "Compiling took {compile_seconds:.1f} s, and a step {step_seconds:.3g} s."
)


class Case(StrEnum):
    WAVE = "wave"
    VORTEX = "vortex"
    FREESTREAM = "freestream"


def _require_one(**options: object) -> None:
    if sum(value is not None for value in options.values()) != 1:
        raise typer.BadParameter(f"give exactly one of {' and '.join(f'--{n}' for n in options)}")


@app.command()
def run(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[CASE.toml]", help="A flow. Options replace the file's keys."),
    ] = None,
    case: Annotated[
        Case | None, typer.Option(help="A problem with an exact solution, in place of a file.")
    ] = None,
    order: Annotated[
        int | None, typer.Option(metavar="P", help="Of the polynomials, from 1 to 5.")
    ] = None,
    box: Annotated[
        int | None, typer.Option(metavar="N", help="A periodic box with N cells a side.")
    ] = None,
    dim: Annotated[int | None, typer.Option(min=2, max=3, help="Of the box. Default: 2.")] = None,
    mesh: Annotated[Path | None, typer.Option(metavar="FILE", help="Gmsh 2.2 or 4.1.")] = None,
    time: Annotated[
        float | None, typer.Option(metavar="T", min=0, help="Stop at this time.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Stop after step N.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For VTU and restart files.")
    ] = None,
    every: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Also write every N steps.")
    ] = None,
    restart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Go on from this file.")
    ] = None,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the figures as JSON.")
    ] = None,
    cfl: Annotated[
        float | None, typer.Option(help="Scales the time step; stable up to 1. Default: 0.7.")
    ] = None,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the outputs of another problem.")
    ] = False,
) -> None:
    """Solve the flow of a case file, or a --case that is compared with its exact solution."""
    if (file is None) == (case is None):
        raise typer.BadParameter("give exactly one of a case file and --case")
    if time is not None and not math.isfinite(time):
        raise typer.BadParameter(f"--time must be finite, got {time}")
    if file is None:
        if order is None:
            raise typer.BadParameter("--case needs --order")
        _require_one(box=box, mesh=mesh)
        _require_one(time=time, steps=steps)
        if mesh is not None and dim is not None:
            raise typer.BadParameter("--dim goes with --box; a mesh file has its own")
        if every and output is None:
            raise typer.BadParameter("--every needs --output")
    elif box is not None or dim is not None:
        raise typer.BadParameter("--box and --dim go with --case; a case file names its mesh")
    with reported():
        from meshfuse import dg
        from meshfuse.dg.lattice import PeriodicBox
        from meshfuse.dg.running import Run
        from meshfuse.dg.series import Series
        from meshfuse.dg.solver import DEFAULT_CFL

        if file is not None:
            require_extra("dg", "pydantic")
            from meshfuse.dg.casefile import read_case
            from meshfuse.dg.flows import Flow

    with on_ranks(dg.InputError, dg.SolutionError) as world, ExitStack() as held:
        work: BaseRun
        if file is None:
            assert case is not None
            assert order is not None
            grid = PeriodicBox([box or 0] * (dim or 2)) if mesh is None else dg.read_gmsh(mesh)
            cfl = DEFAULT_CFL if cfl is None else cfl
            work, inputs = Run(case.value, grid, order, world, cfl=cfl, compile=compiled), [mesh]
            series = None if output is None else Series(output, work.space, work.name)
        else:
            ends = {"time": time, "steps": steps}
            own = read_case(
                file, mesh=mesh, order=order, output=output, every=every, cfl=cfl, **ends
            )
            time, steps, every, inputs = (
                own.time,
                own.steps,
                own.every,
                [file, own.mesh, own.initial],
            )
            work = flow = Flow(file, own, world, compile=compiled)
            if own.initial is not None and restart is None:
                flow.start_from(own.initial)
            series = Series(own.output, work.space, work.name, has_history=True)
            flow.record = series.record
        if restart is not None:
            work.resume(restart)
        if series is not None and world.rank == 0:
            held.enter_context(locked(series.folder))
            series.claim(work.state, inputs, restart, overwrite)
        if summary is not None and world.rank == 0:
            if series is not None:
                series.refuse_inside(summary)
            check_output(
                summary, work.other_summary, inputs=[*inputs, restart], overwrite=overwrite
            )
        if compiled:
            require_compiler()
        if world.device.type == "cpu":
            keep_freed_memory()
        _advance(work, time, steps, series, every)
        figures = work.summary()
        if summary is not None and world.rank == 0:
            write_atomically(summary, json.dumps(figures, indent=2) + "\n")
        typer.echo(_CLOSING.format(**figures, results=work.describe(figures)))


def _advance(
    work: "BaseRun",
    time: float | None,
    steps: int | None,
    series: "Series | None",
    every: int | None,
) -> None:
    """The progress is in hundredths, since the number of steps to a time is not known."""
    with progress(100, unit="percent", rank=work.space.world.rank) as advance:
        shown, saved = 0, None
        for state in work.advance(time, steps):
            share, status = work.progress(time, steps)
            while shown < int(100 * share):
                advance(status)
                shown += 1
            if series is not None and every and state.step % every == 0:
                series.save(state)
                saved = state.step
    if series is not None and saved != work.state.step:
        series.save(work.state)
