"""`meshfuse bench`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from meshfuse.bench import machine
from meshfuse.bench.results import Result
from meshfuse.bench.suites import SUITES
from meshfuse.cli.doctor import require_compiler
from meshfuse.files import check_writable, write_atomically

JSON_VERSION = 1
_VERDICTS = {True: "ok", False: "WRONG", None: ""}


def _print(result: Result, previous: Result | None) -> None:
    def line(first: str, cells: Iterable[str]) -> str:
        widths = (max(len(heading), 7) + 2 for heading in result.cells)
        return first.ljust(34) + "".join(map(str.rjust, cells, widths))

    if previous is None or list(previous.cells) != list(result.cells):
        typer.secho(line("", result.cells), bold=True)
    typer.echo(f"{line(result.case, result.cells.values())}  {_VERDICTS[result.accurate]}".rstrip())


def _choose(suite: str | None) -> list[str]:
    if suite is None:
        obstacles = {name: SUITES[name].why_cannot_run() for name in SUITES}
        for name in filter(obstacles.get, SUITES):
            typer.echo(f"Skipping {name!r}: {obstacles[name]}.")
        return [name for name in SUITES if not obstacles[name]]
    if suite not in SUITES:
        raise typer.BadParameter(f"unknown suite {suite!r}; the suites are {', '.join(SUITES)}")
    if obstacle := SUITES[suite].why_cannot_run():
        raise typer.BadParameter(f"cannot run {suite!r}: {obstacle}")
    return [suite]


def bench(
    suite: Annotated[
        str | None, typer.Argument(help=f"One of {', '.join(SUITES)}. Default: all that run here.")
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the results here.")
    ] = None,
    max_autotune: Annotated[
        bool, typer.Option("--max-autotune", help="Let Inductor tune, for both compilers.")
    ] = False,
) -> None:
    """Measure meshfuse beside eager and stock torch.compile, and check its results."""
    suites = _choose(suite)
    if json_path is not None:
        try:
            check_writable(json_path)
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="--json") from error
    require_compiler()
    facts = machine.describe()
    typer.echo("; ".join(f"{name} {facts[name]}" for name in ("PyTorch", "Triton", "CPU", "GPU")))
    options = {"max_autotune": True} if max_autotune else {}
    entries = []
    for name in suites:
        typer.secho(f"\n{name}: {SUITES[name].about}", bold=True)
        previous = None
        for result in SUITES[name].run(options):
            _print(result, previous)
            previous = result
            entries.append(
                {"suite": name, "case": result.case, **result.figures, "accurate": result.accurate}
            )
            if json_path is not None:  # after every case, so that an interrupted run keeps its work
                document = {"version": JSON_VERSION, "machine": facts, "results": entries}
                write_atomically(json_path, json.dumps(document, indent=2) + "\n")
    if any(entry["accurate"] is False for entry in entries):
        raise typer.Exit(1)
