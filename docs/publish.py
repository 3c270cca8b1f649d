"""Merge benchmark results into results.json, and write the docs' tables and charts from it.

python docs/publish.py run.json --commit 1a2b3c4
python docs/publish.py
"""

import re
from pathlib import Path
from typing import Annotated

import typer
from figures import pages, results

from meshfuse.files import write_atomically

ROOT = Path(__file__).parents[1]


def publish(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(exists=True, dir_okay=False, help="Files of `meshfuse bench --json`."),
    ] = None,
    commit: Annotated[str, typer.Option(help="The hash of the commit that they measured.")] = "",
    card: Annotated[
        str | None, typer.Option(help="A name for the device, instead of the one in the files.")
    ] = None,
) -> None:
    """Merge the runs, if any, and regenerate the tables and charts. A later run wins."""
    if runs and not re.fullmatch("[0-9a-f]{7,40}", commit):
        raise typer.BadParameter("give the hash of the measured commit", param_hint="--commit")
    current = results.load(ROOT / pages.RESULTS)
    for path in runs or []:
        try:
            measured, left_out = results.read_run(path, commit[:7], card)
        except results.MergeError as error:
            raise typer.BadParameter(str(error)) from error
        current |= measured
        typer.echo(f"{path}: {len(measured)} results")
        for name in left_out:
            typer.echo(f"Left out {name}: it failed or was skipped.")
    listed = results.in_order(current)
    for suite, case in sorted(current.keys() - listed.keys()):
        typer.echo(f"Dropped {suite}/{case}: no suite has that case.")
    write_atomically(ROOT / pages.RESULTS, results.as_text(listed))
    for path in pages.update(ROOT, listed):
        typer.echo(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    typer.run(publish)
