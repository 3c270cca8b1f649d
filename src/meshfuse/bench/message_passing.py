"""Running the cases of message passing."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from meshfuse.bench.cases import CASES, Case
from meshfuse.bench.cold import cold_seconds
from meshfuse.bench.results import Result, gibibytes
from meshfuse.compiler.compare import Comparison, compare


def _measure(case: Case, max_autotune: bool) -> Comparison:
    model, arguments = case.build()
    options = {"triton.cudagraphs": case.cuda_graphs, "max_autotune": max_autotune}
    with case.modes():
        return compare(model, arguments, options={name: True for name, on in options.items() if on})


def compared(name: str, measured: Comparison, layers: int | None = None) -> Result:
    """With `layers`, the table's times are for one."""
    variants = {"eager": measured.eager, "stock": measured.stock, "ours": measured.meshfuse}
    cells = {f"{n} ms": f"{v.milliseconds / (layers or 1):.2f}" for n, v in variants.items()}
    cells["speed"] = f"{measured.speedup:.2f}x"
    cells |= {f"{n} GiB": gibibytes(variants[n].peak_bytes) for n in ("stock", "ours")}
    errors = {n: variants[n].error for n in ("eager", "ours")}
    cells |= {f"{n} error": "-" if e is None else f"{e:.1e}" for n, e in errors.items()}
    figures = {"layers": layers, "speedup": measured.speedup, **asdict(measured)}
    return Result(name, cells, figures, measured.accurate)


def run(suite: str, max_autotune: bool) -> Iterator[Result]:
    for case in CASES[suite]:
        yield compared(case.name, _measure(case, max_autotune), case.layers)
        torch.cuda.empty_cache()
    for position, case in enumerate(CASES[suite]):
        if case.cold_compile and not max_autotune:
            stock, ours = (cold_seconds(suite, position, name) for name in ("inductor", "meshfuse"))
            cells = {
                "stock s": f"{stock:.1f}",
                "ours s": f"{ours:.1f}",
                "ratio": f"{ours / stock:.2f}",
            }
            figures = {"stock_seconds": stock, "meshfuse_seconds": ours}
            yield Result(f"cold compile, {case.name}", cells, figures, None)
