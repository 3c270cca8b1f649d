"""Running the suites."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from meshfuse.bench.cases import SUITES, Case
from meshfuse.bench.cold import cold_seconds
from meshfuse.compiler.compare import Comparison, compare


@dataclass(frozen=True)
class Result:
    suite: str
    case: Case
    comparison: Comparison
    cold_seconds: dict[str, float] | None  # by backend

    def as_json(self) -> dict[str, Any]:
        return {
            "suite": self.suite,
            "case": self.case.name,
            "layers": self.case.layers,
            "speedup": self.comparison.speedup,
            **asdict(self.comparison),
            "cold_compile_seconds": self.cold_seconds,
        }


def can_run(suite: str) -> bool:
    return torch.cuda.is_available() or all(case.device == "cpu" for case in SUITES[suite])


def measure(case: Case, max_autotune: bool = False) -> Comparison:
    model, arguments = case.build()
    options = {"triton.cudagraphs": case.cuda_graphs, "max_autotune": max_autotune}
    with case.modes():
        return compare(model, arguments, options={name: True for name, on in options.items() if on})


def run_suite(suite: str, max_autotune: bool = False) -> Iterator[Result]:
    for position, case in enumerate(SUITES[suite]):
        comparison = measure(case, max_autotune)
        torch.cuda.empty_cache()
        cold = None
        if case.cold_compile and not max_autotune:
            cold = {name: cold_seconds(suite, position, name) for name in ("inductor", "meshfuse")}
        yield Result(suite, case, comparison, cold)
