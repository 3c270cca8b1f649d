"""`meshfuse bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from meshfuse.bench import machine
from meshfuse.bench.cases import SUITES
from meshfuse.bench.run import Result, can_run, run_suite
from meshfuse.cli.doctor import require_compiler
from meshfuse.files import check_writable, write_atomically

JSON_VERSION = 1
_COLUMNS = "{:<26}{:>8}{:>8}{:>10}{:>8}{:>12}{:>10}{:>9}{:>10}  {}"


def _print(result: Result) -> None:
    measured = result.comparison
    variants = (measured.eager, measured.stock, measured.meshfuse)
    times = (f"{variant.milliseconds / result.case.layers:.2f}" for variant in variants)
    memory = (f"{variant.peak_bytes / 2**30:.2f}" for variant in variants[1:])
    errors = (f"{variant.error:.1e}" for variant in variants[::2])
    verdict = {True: "ok", False: "TOO LARGE", None: "not judged"}[measured.accurate]
    speed = f"{measured.speedup:.2f}x"
    typer.echo(_COLUMNS.format(result.case.name, *times, speed, *memory, *errors, verdict))
    if result.cold_seconds:
        stock, ours = result.cold_seconds.values()
        typer.echo(
            f"  cold compile: stock {stock:.1f} s, meshfuse {ours:.1f} s ({ours / stock:.2f})"
        )


def _choose(suite: str | None) -> list[str]:
    if suite is None:
        for name in SUITES:
            if not can_run(name):
                typer.echo(f"Skipping {name!r}, which needs a GPU.")
        return list(filter(can_run, SUITES))
    if suite not in SUITES:
        raise typer.BadParameter(f"unknown suite {suite!r}; the suites are {', '.join(SUITES)}")
    if not can_run(suite):
        raise typer.BadParameter(f"the suite {suite!r} needs a GPU, and PyTorch sees none")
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
    results: list[Result] = []
    for name in suites:
        typer.echo(f"\n{'':<26}{'ms a layer':>26}{'peak GiB':>30}{'error':>19}")
        headings = ("eager", "stock", "meshfuse", "speed", "stock", "meshfuse", "eager", "meshfuse")
        typer.secho(_COLUMNS.format(name, *headings, "").rstrip(), bold=True)
        for result in run_suite(name, max_autotune):
            _print(result)
            results.append(result)
            if json_path is not None:  # after every case, so that an interrupted run keeps its work
                cases = [result.as_json() for result in results]
                document = {"version": JSON_VERSION, "machine": facts, "results": cases}
                write_atomically(json_path, json.dumps(document, indent=2) + "\n")
    if any(result.comparison.accurate is False for result in results):
        raise typer.Exit(1)
