"""`meshfuse bench`."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from meshfuse.bench import harness, machine, report, suites
from meshfuse.bench.cases import Case
from meshfuse.bench.job import Job
from meshfuse.bench.suites import SUITES
from meshfuse.cli.doctor import require_compiler
from meshfuse.cli.options import Overwrite
from meshfuse.files import write_atomically
from meshfuse.outputs import check_output, read_json_object


def _choose(suite: str | None, patterns: list[str], listing: bool) -> list[tuple[str, Case]]:
    """A list names the cases of a GPU's suites on any machine."""
    if suite is not None and suite not in SUITES:
        raise typer.BadParameter(f"unknown suite {suite!r}; the suites are {', '.join(SUITES)}")
    usable = []
    for name in SUITES if suite is None else [suite]:
        needs = SUITES[name].needs
        if not (obstacle := needs.why_not_installed() if listing else needs.why_unmet()):
            usable.append(name)
        elif suite is None:
            typer.echo(f"Skipping {name!r}: {obstacle}.", err=listing)
        else:
            raise typer.BadParameter(f"cannot run {suite!r}: {obstacle}")
    try:
        return suites.choose(usable, patterns)
    except suites.NoCaseError as error:
        raise typer.BadParameter(str(error), param_hint="--case") from error


def _printed(chosen: list[tuple[str, Case]], job: Job, jobs: int) -> Iterator[dict[str, Any]]:
    """Measure the cases, print each as it comes, and yield its entry for the JSON file."""
    shown_suite, shown_headings = None, None
    for suite, case, outcome in suites.measure(chosen, job, jobs):
        if suite != shown_suite:
            typer.secho(f"\n{suite}: {SUITES[suite].about}", bold=True)
            shown_suite, shown_headings = suite, None
        if outcome.result is not None and outcome.result.cells:
            headings = report.headings(outcome.result)
            if headings != shown_headings or job.wants_profile:
                typer.secho(shown_headings := headings, bold=True)
        typer.echo("\n".join(report.lines(case, outcome)))
        yield report.entry(suite, case, outcome)


def _objection(chosen: list[tuple[str, Case]], is_whole: bool, path: Path) -> str | None:
    """A run of whole suites also replaces cases that those suites no longer have."""
    earlier = read_json_object(path)
    if not earlier.keys() >= {"version", "machine", "results"} or not isinstance(
        earlier["results"], list
    ):
        return "it holds no results of `meshfuse bench`"
    names, cases = [suite for suite, _ in chosen], [(suite, case.name) for suite, case in chosen]
    if any(not isinstance(r, dict) or r.get("suite") not in names for r in earlier["results"]):
        return "it holds the results of other suites"
    if not is_whole and any((r["suite"], r.get("case")) not in cases for r in earlier["results"]):
        return "it holds the results of cases that --case leaves out"
    return None


def bench(
    suite: Annotated[
        str | None, typer.Argument(help=f"One of {', '.join(SUITES)}. Default: all that run here.")
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option(
            "--case",
            metavar="PATTERN",
            help="Only the cases whose name, or SUITE/name, begins so. Takes * and ?. Repeatable.",
        ),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Name the cases, and run none.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Cases to compile at once. Default: one a core, up to 16."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="List each case's kernels by time.")
    ] = False,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the results here.")
    ] = None,
    max_autotune: Annotated[
        bool, typer.Option("--max-autotune", help="Let Inductor tune, for both compilers.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure meshfuse beside eager and stock torch.compile, and check its results."""
    chosen = _choose(suite, patterns or [], listing)
    if listing:
        typer.echo("\n".join(f"{name}/{case.name}" for name, case in chosen))
        return
    if json_path is not None:
        try:
            check_output(json_path, partial(_objection, chosen, not patterns), overwrite=overwrite)
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="--json") from error
    require_compiler()
    facts = machine.describe()
    typer.echo("; ".join(f"{name} {facts[name]}" for name in ("PyTorch", "Triton", "CPU", "GPU")))
    typer.echo(
        f"Cases to compile and measure: {len(chosen)}. The first may take minutes.", err=True
    )
    job = Job({"max_autotune": True} if max_autotune else {}, wants_profile=profile)
    entries = []
    for entry in _printed(chosen, job, jobs or harness.default_jobs()):
        entries.append(entry)
        if json_path is not None:  # after every case, so that an interrupted run keeps its work
            document = {"version": report.JSON_VERSION, "machine": facts, "results": entries}
            write_atomically(
                json_path, json.dumps(document | {"options": job.options}, indent=2) + "\n"
            )
    if any(entry["accurate"] is False or "failure" in entry for entry in entries):
        raise typer.Exit(1)
