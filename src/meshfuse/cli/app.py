"""The command and its subcommands."""

import typer

from meshfuse.cli import dg, graphcast, onnx
from meshfuse.cli.bench import bench
from meshfuse.cli.demo import demo
from meshfuse.cli.doctor import doctor
from meshfuse.cli.options import Command

app = typer.Typer(
    help="A torch.compile backend for programs on meshes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, bench, doctor):
    app.command()(command)
app.add_typer(dg.app, name="dg")
app.add_typer(graphcast.app, name="graphcast")
app.add_typer(onnx.app, name="onnx")
for group in (app, dg.app, graphcast.app, onnx.app):
    for registered in group.registered_commands:
        registered.cls = Command
