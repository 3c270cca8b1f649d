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
from meshfuse.files import write_atomically
from meshfuse.outputs import check_output, locked

if TYPE_CHECKING:
    from meshfuse.dg.running import Run
    from meshfuse.dg.series import Series

app = typer.Typer(help="Run the discontinuous Galerkin solver.", no_args_is_help=True)


_CLOSING = (
    "{elements:,} elements, {steps} steps to time {time:.6g}: L2 error {l2_error:.3e}, "
    "mass drift {mass_drift:.1e}.\n"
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
    case: Annotated[Case, typer.Option(help="A problem with an exact solution.")],
    order: Annotated[int, typer.Option(metavar="P", help="Of the polynomials, from 1 to 5.")],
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
    cfl: Annotated[float, typer.Option(help="Scales the time step; stable up to 1.")] = 0.7,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the outputs of another problem.")
    ] = False,
) -> None:
    """Solve a case, and compare it with the exact solution."""
    _require_one(box=box, mesh=mesh)
    _require_one(time=time, steps=steps)
    if time is not None and not math.isfinite(time):
        raise typer.BadParameter(f"--time must be finite, got {time}")
    if mesh is not None and dim is not None:
        raise typer.BadParameter("--dim goes with --box; a mesh file has its own")
    if every and output is None:
        raise typer.BadParameter("--every needs --output")
    with reported():
        from meshfuse import dg
        from meshfuse.dg.lattice import PeriodicBox
        from meshfuse.dg.running import Run
        from meshfuse.dg.series import Series

    with on_ranks(dg.InputError, dg.SolutionError) as world, ExitStack() as held:
        grid = PeriodicBox([box or 0] * (dim or 2)) if mesh is None else dg.read_gmsh(mesh)
        work = Run(case.value, grid, order, world, cfl=cfl, compile=compiled)
        if restart is not None:
            work.resume(restart)
        series = None if output is None else Series(output, work.space, work.name)
        if series is not None and world.rank == 0:
            held.enter_context(locked(series.folder))
            series.claim(work.state.step, mesh, restart, overwrite)
        if summary is not None and world.rank == 0:
            if series is not None:
                series.refuse_inside(summary)
            check_output(summary, work.other_summary, inputs=[mesh, restart], overwrite=overwrite)
        if compiled:
            require_compiler()
        if world.device.type == "cpu":
            keep_freed_memory()
        _advance(work, time, steps, series, every)
        figures = work.summary()
        if summary is not None and world.rank == 0:
            write_atomically(summary, json.dumps(figures, indent=2) + "\n")
        typer.echo(_CLOSING.format(**figures))


def _advance(
    work: "Run", time: float | None, steps: int | None, series: "Series | None", every: int | None
) -> None:
    """The progress is in hundredths, since the number of steps to a time is not known."""
    with progress(100, unit="percent", rank=work.space.world.rank) as advance:
        shown, saved = 0, None
        for state in work.advance(time, steps):
            done = int(100 * (state.step / steps if steps else state.time / (time or 1)))
            for _ in range(shown, done):
                advance(f"step {state.step}, time {state.time:.4g}")
            shown = done
            if series is not None and every and state.step % every == 0:
                series.save(state)
                saved = state.step
    if series is not None and saved != work.state.step:
        series.save(work.state)
