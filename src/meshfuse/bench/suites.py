"""The suites behind `meshfuse bench`, and choosing cases from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pkgutil import resolve_name

from meshfuse.bench import harness
from meshfuse.bench.cases import Case, Needs, Summary
from meshfuse.bench.harness import Outcome
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result, skipped

_A_GPU = Needs(gpu=True)


class NoCaseError(LookupError):
    """A pattern matches no case."""


@dataclass(frozen=True)
class Suite:
    about: str
    # The function that lists the suite. It is imported late, since its module may need an extra.
    lister: str
    needs: Needs = _A_GPU

    def rows(self) -> Sequence[Case | Summary]:
        return resolve_name(f"{__package__}.{self.lister}")()


_GRAPH_LIBRARIES = Needs(True, ("scipy", "torch_geometric"), "bench")
SUITES = {
    "processor": Suite("GraphCast's layers; ms a layer", "processors:processor"),
    "layers": Suite("where there is little to gain; ms a layer", "processors:layers"),
    "cpu": Suite("ms a layer", "processors:cpu", Needs()),
    "networks": Suite("graph networks of the field", "networks.suite:steps", _GRAPH_LIBRARIES),
    "compile": Suite("cold compiles of `networks`", "networks.suite:compiles", _GRAPH_LIBRARIES),
    "widths": Suite("other edge MLPs, training", "networks.widths:cases"),
    "masks": Suite(
        "attention under a mask", "masks:cases", Needs(True, ("scipy", "xarray"), "graphcast")
    ),
    "norm": Suite("LayerNorm, forward and backward", "norm:cases"),
    "affine": Suite("a linear and its activation, float16", "products:affine"),
    "matmul": Suite("products with permutations and scales", "products:matmul"),
    "transformer": Suite(
        "Hugging Face's models", "transformer:cases", Needs(True, ("transformers",), "transformers")
    ),
    "onnx": Suite("imported models, inference", "onnx:cases", Needs(False, ("onnx",), "onnx")),
    "libraries": Suite("other people's models, training", "library_suite:cases"),
    "dg": Suite("many boundaries, and the solver", "dg:cases"),
    "scaling": Suite(
        "one simulated rank of the solver; ms a step",
        "scaling:cases",
        Needs(True, ("meshio", "modepy", "pymetis", "scipy"), "dg,distributed"),
    ),
    "graphcast": Suite(
        "0.25°, 37 levels, bfloat16",
        "graphcast:cases",
        Needs(True, ("pymetis", "scipy", "xarray", "netCDF4"), "distributed,graphcast"),
    ),
}


def matches(pattern: str, suite: str, case: str) -> bool:
    """Whether the shell-style `pattern` matches the start of `case` or of `suite/case`."""
    names = (case, f"{suite}/{case}") if "/" in pattern else (case,)
    return any(fnmatchcase(name, f"{pattern}*") for name in names)


def _advice(pattern: str, searched: Sequence[str]) -> str:
    """What to tell a user whose pattern matches no case of the suites that were searched."""
    for name, suite in SUITES.items():
        if name in searched or suite.needs.why_not_installed():
            continue
        if any(isinstance(row, Case) and matches(pattern, name, row.name) for row in suite.rows()):
            obstacle = suite.needs.why_unmet() or "another suite was asked for"
            return f"the suite {name!r} has one, but {obstacle}"
    if pattern in SUITES:
        return f"to run that suite, write `meshfuse bench {pattern}`"
    return "--list names the cases"


def choose(suites: Sequence[str], patterns: Sequence[str]) -> list[tuple[str, Case]]:
    """The cases that match any of the patterns, or all if there is none, with their suites."""
    cases = [(name, row) for name in suites for row in SUITES[name].rows() if isinstance(row, Case)]
    for pattern in patterns:
        if not any(matches(pattern, suite, case.name) for suite, case in cases):
            raise NoCaseError(f"no case matches {pattern!r}; {_advice(pattern, suites)}")
    wanted = patterns or [""]
    return [(s, case) for s, case in cases if any(matches(p, s, case.name) for p in wanted)]


def measure(
    chosen: Sequence[tuple[str, Case]], job: Job, jobs: int
) -> Iterator[tuple[str, str, Outcome]]:
    """Yield each case's suite, name and outcome as it comes, and each summary when it is known."""
    runnable = []
    for suite, case in chosen:
        if reason := case.needs.why_unmet():
            yield suite, case.name, Outcome(skipped(reason))
        else:
            runnable.append((suite, case))
    results: dict[str, dict[str, Result]] = {suite: {} for suite, _ in runnable}
    for position, outcome in harness.run([case for _, case in runnable], job, jobs):
        suite, case = runnable[position]
        yield suite, case.name, outcome
        if outcome.result is None:
            continue
        known = results[suite]
        known[case.name] = outcome.result
        for row in SUITES[suite].rows():
            if isinstance(row, Summary) and case.name in row.cases and known.keys() >= {*row.cases}:
                yield suite, row.name, Outcome(row.compute([known[name] for name in row.cases]))
