"""`meshfuse doctor`."""

import typer

from meshfuse.bench import machine


def require_compiler() -> None:
    if problem := machine.why_cannot_compile():
        typer.echo(problem, err=True)
        raise typer.Exit(1)


def doctor() -> None:
    """Print versions and the device, and say what is missing or untested."""
    for name, value in machine.describe().items():
        typer.echo(f"{name:<14}{value}")
    typer.echo()
    for reason in machine.untested_versions():
        typer.echo(reason)
    if limit := machine.why_algebra_only():
        typer.echo(f"Only the algebraic rules will apply, without the fused kernels: {limit}.")
    require_compiler()
    typer.echo("Ready to compile.")
