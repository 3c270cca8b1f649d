"""Running the cases of message passing."""

from collections.abc import Iterator
from typing import Any

import torch

from meshfuse.bench.cases import CASES, Case
from meshfuse.bench.cold import cold_seconds
from meshfuse.bench.results import Result, compared
from meshfuse.compiler.compare import Comparison, compare


def _measure(case: Case, options: dict[str, Any]) -> Comparison:
    model, arguments = case.build()
    in_graphs = {"triton.cudagraphs": True} if case.cuda_graphs else {}
    with case.modes():
        return compare(model, arguments, options=options | in_graphs)


def run(suite: str, options: dict[str, Any]) -> Iterator[Result]:
    for case in CASES[suite]:
        yield compared(case.name, _measure(case, options), case.layers)
        torch.cuda.empty_cache()
    for position, case in enumerate(CASES[suite]):
        if case.cold_compile and not options:  # the new process would not have them
            stock, ours = (cold_seconds(suite, position, name) for name in ("inductor", "meshfuse"))
            cells = {
                "stock s": f"{stock:.1f}",
                "ours s": f"{ours:.1f}",
                "ratio": f"{ours / stock:.2f}",
            }
            figures = {"stock_seconds": stock, "meshfuse_seconds": ours}
            yield Result(f"cold compile, {case.name}", cells, figures, None)
