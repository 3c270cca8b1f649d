"""`meshfuse onnx`. Its dependency is an extra, so it is imported only when it runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer
from torch import Tensor

from meshfuse.cli.doctor import require_compiler
from meshfuse.cli.options import Overwrite
from meshfuse.cli.problems import reported
from meshfuse.distributed.world import best_device

if TYPE_CHECKING:
    from meshfuse.onnx.model import Model

app = typer.Typer(help="Explain or run an ONNX model.", no_args_is_help=True)

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
_INPUTS = typer.Option("--input", metavar="IN.npz", help="An array for each input, by name.")


@contextmanager
def _loaded(path: Path) -> Iterator["Model"]:
    with reported():
        from meshfuse import onnx

    with reported(onnx.ModelError, onnx.InputError), torch.no_grad():
        yield onnx.load(path)


def _run_eagerly(model: "Model", inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """On the CPU, where a wrong index is an error. Compiled, it may end the process."""
    from meshfuse.onnx.running import naming_the_node

    with naming_the_node(model._program):
        return model(*model._in_order(inputs))


def _to_best_device(model: "Model", inputs: dict[str, Tensor]) -> list[Tensor]:
    device, values = best_device(), model._in_order(inputs)
    model.to(device)
    return [value.to(device) for value in values]


def _read_sizes(settings: list[str]) -> dict[str, int]:
    pairs = [setting.rpartition("=")[::2] for setting in settings]
    for setting, (name, size) in zip(settings, pairs, strict=True):
        if not name or not size.isdecimal() or len(size) > 18:
            raise typer.BadParameter(f"expected NAME=N, got {setting!r}", param_hint="--size")
    sizes = {name: int(size) for name, size in pairs}
    if twice := [name for name, size in pairs if sizes[name] != int(size)]:
        raise typer.BadParameter(f"{twice[0]!r} is given two sizes", param_hint="--size")
    return sizes


@app.command()
def explain(
    path: ModelPath,
    input_path: Annotated[Path | None, _INPUTS] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="A free size of the made-up inputs. Default: 8."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Apply rules even where they would not pay.")
    ] = False,
) -> None:
    """Print what the rules do to a model in inference. Line N is the file's Nth node."""
    if input_path is not None and size:
        raise typer.BadParameter("--size is for made-up inputs; those of --input have their own")
    sizes = _read_sizes(size or [])
    with _loaded(path) as model:
        from meshfuse.diagnostics.explain import explain_with_graphs
        from meshfuse.onnx.counts import count_calls
        from meshfuse.onnx.running import example_inputs, read_inputs

        program = model._program
        inputs = read_inputs(program, input_path) if input_path else example_inputs(program, sizes)
        _run_eagerly(model, inputs)
        arguments = _to_best_device(model, inputs)
        report, graphs = explain_with_graphs(model, arguments, None, {"meshfuse.force": force})
    before, after = (sum((count_calls(g[side]) for g in graphs), Counter[str]()) for side in (0, 1))
    shapes = ", ".join(f"{name!r} {list(value.shape)}" for name, value in inputs.items())
    typer.echo(f"Inputs: {shapes or 'none'}.\n{report}")
    for kind in ("transposes", "products"):
        typer.echo(f"{kind.capitalize()}: {before[kind]} before, {after[kind]} after.")


@app.command()
def run(
    path: ModelPath,
    input_path: Annotated[Path, _INPUTS],
    output: Annotated[Path, typer.Option(metavar="OUT.npz", help="For the outputs, by name.")],
    compiled: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Run a model, compiled for the GPU if there is one."""
    with _loaded(path) as model:
        from meshfuse.onnx.running import check_outputs, read_inputs, write_outputs

        stamp = check_outputs(model._program, path, input_path, output, overwrite)
        inputs = read_inputs(model._program, input_path)
        results = _run_eagerly(model, inputs)
        if compiled:
            require_compiler()
            arguments = _to_best_device(model, inputs)
            results = torch.compile(model, backend="meshfuse")(*arguments)
        write_outputs(model._program, results, output, stamp)
    for name, result in zip(model.output_names, results, strict=True):
        typer.echo(f"Wrote {name!r} {list(result.shape)}.")
