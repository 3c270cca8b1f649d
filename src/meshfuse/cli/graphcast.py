"""`meshfuse graphcast`. Its dependencies are an extra, so they are imported only when it runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

from meshfuse.cli.doctor import require_compiler
from meshfuse.cli.options import Overwrite
from meshfuse.cli.problems import on_ranks, reported
from meshfuse.cli.progress import progress
from meshfuse.distributed.world import World
from meshfuse.extras import require_extra

if TYPE_CHECKING:
    from meshfuse.graphcast import GraphCast
    from meshfuse.graphcast.running import Runtime

app = typer.Typer(help="Run, score and train GraphCast.", no_args_is_help=True)


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


class FileLayout(StrEnum):
    GRAPHCAST = "graphcast"
    CF = "cf"
    WEATHERBENCH = "weatherbench"


_DATA = "netCDF, Zarr or GRIB: a file, a folder, a pattern, a zip or a Zarr store's URL."
PrecipitationWindow = Annotated[
    str | None,
    typer.Option(
        metavar="HOURS|start", help="What precipitation adds up, where its file does not say."
    ),
]
Resolution = Annotated[
    float | None, typer.Option(metavar="DEGREES", help="Interpolate a finer grid to this.")
]


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is no ISO time, such as 2022-01-01T06:00") from None


@contextmanager
def _on_ranks() -> Iterator[World]:
    with reported():
        require_extra("graphcast", "scipy", "xarray", "netCDF4", "cf_units")
    from meshfuse.graphcast import InputError

    with on_ranks(InputError) as world:
        yield world


def _introduce(model: "GraphCast", runtime: "Runtime") -> None:
    if runtime.compiles:
        require_compiler()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    chunks = model.network.schedule.chunks
    typer.echo(
        f"{parameters:,} parameters on a grid of {model.domain.grid}"
        + (f" in {chunks} chunks" if chunks > 1 else "")
        + (f", split over {runtime.world.size} ranks" if runtime.world.size > 1 else "")
        + f", in {str(runtime.dtype).removeprefix('torch.')} on {runtime.device}"
        + ("; the first step compiles." if runtime.compiles else ".")
    )


@app.command()
def forecast(
    checkpoint: Annotated[Path, typer.Option(metavar="C.npz", help="In DeepMind's format.")],
    stats: Annotated[Path, typer.Option(metavar="DIR", help="Holds the three *_by_level.nc.")],
    inputs: Annotated[
        list[str], typer.Option("--input", metavar="DATA", help=f"{_DATA} Repeatable.")
    ],
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="40 steps of 6 h are ten days.")],
    output: Annotated[Path, typer.Option(help="netCDF, or Zarr if the name ends in .zarr.")],
    dtype: Annotated[Precision, typer.Option(help="Of the network.")] = Precision.FLOAT32,
    start: Annotated[
        list[datetime] | None,
        typer.Option(
            parser=_time,
            metavar="TIME",
            help="Of the newest input frame, in UTC. Repeat for more forecasts.",
        ),
    ] = None,
    until: Annotated[
        datetime | None,
        typer.Option(parser=_time, metavar="TIME", help="The last start of a range from --start."),
    ] = None,
    every: Annotated[
        int | None, typer.Option(metavar="HOURS", min=1, help="Between the starts of the range.")
    ] = None,
    variables: Annotated[
        list[str] | None,
        typer.Option("--variable", metavar="NAME", help="Write only this. Repeatable."),
    ] = None,
    levels: Annotated[
        list[int] | None,
        typer.Option("--level", metavar="HPA", help="Write only this. Repeatable."),
    ] = None,
    write_every: Annotated[
        int, typer.Option(metavar="STEPS", min=1, help="Write only the multiples of this step.")
    ] = 1,
    layout: Annotated[
        FileLayout, typer.Option(help="The output's axes: DeepMind's, CDO's or WeatherBench 2's.")
    ] = FileLayout.GRAPHCAST,
    precipitation_window: PrecipitationWindow = None,
    resolution: Resolution = None,
    any_resolution: Annotated[
        bool,
        typer.Option("--any-resolution", help="Run on a grid that the model was not trained on."),
    ] = False,
    max_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Work in chunks to stay within this.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Also draw the last step.")
    ] = None,
    compiled: Annotated[
        bool | None, typer.Option("--compile/--no-compile", help="Default: only on a GPU.")
    ] = None,
    graph_ranks: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Ranks that split each forecast's graph.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Forecast from the first two frames of the input, or from those that end at --start.

    If a run of many starts is killed, the same command goes on from the last whole one.
    """
    began = time.perf_counter()
    with _on_ranks() as world:
        from meshfuse.graphcast.errors import listed
        from meshfuse.graphcast.forecast import Forecast
        from meshfuse.graphcast.running import Runtime
        from meshfuse.graphcast.starts import list_starts
        from meshfuse.graphcast.writing.selection import Selection

        runtime = Runtime(getattr(torch, dtype), max_memory, compiled, world=world)
        job = Forecast(
            checkpoint,
            stats,
            inputs,
            steps,
            output,
            runtime,
            starts=list_starts(start or (), until, every),
            selection=Selection(variables or (), levels or (), write_every),
            layout=layout.value,
            resolution=resolution,
            any_resolution=any_resolution,
            precipitation_window=precipitation_window,
            overwrite=overwrite,
            plot=plot,
            graph_ranks=graph_ranks,
        )
        _introduce(job.model, job.runtime)
        starts = listed(dict.fromkeys(job.contents.starts), 4)
        members = f", for {job.data.members} members" if job.data.members > 1 else ""
        typer.echo(f"{job.steps} x {job.task.step_hours} h from {starts} UTC{members}.")
        if job.resumed:
            typer.echo(f"Resuming: {job.resumed} of {len(job.entries)} forecasts are finished.")
        with progress(len(job.contents.steps) * len(job.rounds), rank=world.rank) as advance:
            job.run(advance)
        typer.echo(f"Wrote {output} in {time.perf_counter() - began:.1f} s.")


@app.command()
def verify(
    forecasts: Annotated[
        list[str], typer.Option("--forecast", metavar="DATA", help="In any layout. Repeatable.")
    ],
    truth: Annotated[list[str], typer.Option(metavar="DATA", help=f"{_DATA} Repeatable.")],
    climatology: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Means by dayofyear and hour, for anomaly correlation."),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write all scores here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Also draw the scores by lead time.")
    ] = None,
    precipitation_window: PrecipitationWindow = None,
    resolution: Resolution = None,
    overwrite: Overwrite = False,
) -> None:
    """Score forecasts by RMSE, bias and anomaly correlation, beside persistence."""
    with _on_ranks() as world:
        from meshfuse.graphcast.verification.report import table
        from meshfuse.graphcast.verification.run import Verification

        if world.rank:
            return
        job = Verification(
            forecasts,
            truth,
            climatology,
            resolution=resolution,
            precipitation_window=precipitation_window,
            json_path=json_path,
            plot=plot,
            overwrite=overwrite,
        )
        with progress(job.size, unit="field") as advance:
            report = job.run(advance)
        typer.echo("\n".join(table(report)))


def _validation_lines(record: dict[str, Any]) -> str:
    by_variable: dict[str, list[str]] = {}
    for label, error in record["rmse"].items():
        name, at, level = label.rpartition("@")
        by_variable.setdefault(name or level, []).append(f"{error:.4g}{at and at + level}")
    width = max(map(len, by_variable))
    lines = (f"\n  {name:<{width}}  {'  '.join(errors)}" for name, errors in by_variable.items())
    loss = record["validation_loss"]
    return f"Validation at step {record['step']}: loss {loss:.4g}, and RMSE{''.join(lines)}"


@app.command()
def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml")], overwrite: Overwrite = False
) -> None:
    """Train from scratch or from a checkpoint. Run it again to resume."""
    with _on_ranks() as world:
        require_extra("graphcast", "pydantic")
        from meshfuse.graphcast.training.run import Run
        from meshfuse.graphcast.training.settings import read_settings

        run = Run(read_settings(config), world, overwrite=overwrite)
        _introduce(run.model, run.runtime)
        resumed = f", resuming after step {len(run.log)}" if run.log else ""
        typer.echo(f"Training samples: {len(run.samples):,}{resumed}.")
        if run.has_other_samples:
            typer.echo("The held-out frames have changed; earlier steps may have trained on them.")
        with progress(run.training.steps, len(run.log), rank=world.rank) as advance:
            for record in run.steps():
                advance(f"loss {record['loss']:.4g}")
                if "rmse" in record:
                    print(_validation_lines(record))  # which the bar moves out of the way for
        typer.echo(f"Wrote {run.folder.checkpoint}, with its statistics in {run.folder.stats}.")
