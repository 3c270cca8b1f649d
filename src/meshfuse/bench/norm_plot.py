"""Bandwidth against shape: `python -m meshfuse.bench.norm_plot RESULTS.json OUT.svg`."""

import json
from pathlib import Path
from typing import Any

import typer

from meshfuse.bench.norm import PASSES
from meshfuse.extras import require_extra
from meshfuse.outputs import check_output, figure_objection, save_figure, stamp

_STAMP = stamp("bench norm")
_LABELS = {"eager": "eager", "stock": "torch.compile", "liger": "Liger-Kernel", "ours": "meshfuse"}


def draw(results: list[dict[str, Any]], path: Path) -> None:
    """A row for each dtype and a column for each variant; a point for each shape."""
    require_extra("graphcast", "matplotlib")
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    shapes = [result for result in results if result["suite"] == "norm" and "width" in result]
    dtypes = list(dict.fromkeys(result["dtype"] for result in shapes))
    variants = [name for name in _LABELS if any(name in r["milliseconds"] for r in shapes)]
    figure = Figure(figsize=(3.4 * len(variants) + 1, 2.6 * len(dtypes)), layout="constrained")
    grid = figure.subplots(len(dtypes), len(variants), sharex=True, sharey=True, squeeze=False)
    widths = LogNorm(min(r["width"] for r in shapes), max(r["width"] for r in shapes))
    copy = PASSES * shapes[0]["bytes"] / shapes[0]["floor_milliseconds"] / 1e9
    for dtype, row in zip(dtypes, grid, strict=True):
        for variant, axes in zip(variants, row, strict=True):
            own = [r for r in shapes if r["dtype"] == dtype and variant in r["milliseconds"]]
            rates = [PASSES * r["bytes"] / r["milliseconds"][variant] / 1e9 for r in own]
            sizes, colours = [r["bytes"] for r in own], [r["width"] for r in own]
            points = axes.scatter(sizes, rates, 14, colours, norm=widths)
            axes.axhline(copy, color="grey", linewidth=1)
            axes.set(xscale="log", title=f"{_LABELS[variant]}, {dtype}")
    figure.supxlabel("Bytes in the input")
    figure.supylabel("TB/s (grey: a copy)")
    figure.colorbar(points, ax=grid, label="Width")
    save_figure(figure, path, _STAMP)


def main(results: Path, output: Path, overwrite: bool = False) -> None:
    try:
        check_output(output, figure_objection(_STAMP), inputs=[results], overwrite=overwrite)
    except OSError as error:
        raise typer.BadParameter(str(error)) from error
    draw(json.loads(results.read_bytes())["results"], output)


if __name__ == "__main__":
    typer.run(main)
