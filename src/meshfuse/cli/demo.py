"""`meshfuse demo`."""

import typer
from rich.console import Console

from meshfuse.bench.demo import Demo
from meshfuse.cli.doctor import require_compiler
from meshfuse.diagnostics.compare import compare
from meshfuse.diagnostics.explain import explain

STEPS = 20


def demo() -> None:
    """Train a small message-passing network, beside eager and stock torch.compile."""
    require_compiler()
    progress = Console(stderr=True)
    task = Demo.sized_to_device()
    nodes, edges, *_ = task.arguments
    typer.echo(
        f"A message-passing network on an icosahedral mesh of {len(nodes):,} nodes and "
        f"{len(edges):,} edges, in {str(nodes.dtype).removeprefix('torch.')} on {nodes.device}."
    )
    typer.secho("\nWhat was fused", bold=True)
    typer.echo(explain(task.model, task.arguments))

    typer.secho("\nTime, memory and error", bold=True)
    with progress.status("Compiling twice and measuring"):
        comparison = compare(task.model, task.arguments)
    typer.echo(comparison)
    typer.echo(f"Outputs and gradients differ from eager's by at most {comparison.from_eager:.1e}.")

    typer.secho('\nTraining with torch.compile(model, backend="meshfuse")', bold=True)
    for step, loss in enumerate(task.train(STEPS), start=1):
        if step == 1 or step % 5 == 0:
            typer.echo(f"step {step:>2}  loss {loss:.4f}")
    if not comparison.accurate:
        typer.echo("The error is not shown to be within twice eager's own.", err=True)
