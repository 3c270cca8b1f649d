"""The lines that `meshfuse bench` prints, and the entries of its JSON file."""

from collections.abc import Iterable, Iterator
from typing import Any

from meshfuse.bench.harness import Outcome
from meshfuse.bench.profiling import Kernel
from meshfuse.bench.results import Result

JSON_VERSION = 1
SHOWN_KERNELS = 20  # the JSON file has them all
_NAME_WIDTH, _KERNEL_WIDTH = 36, 110
_VERDICTS = {True: "ok", False: "WRONG", None: ""}


def _line(first: str, cells: Iterable[str], result: Result) -> str:
    widths = (max(len(heading), 7) + 2 for heading in result.cells)
    return first.ljust(_NAME_WIDTH) + "".join(map(str.rjust, cells, widths))


def headings(result: Result) -> str:
    return _line("", result.cells, result)


def _kernel_lines(variant: str, kernels: list[Kernel]) -> Iterator[str]:
    total, launches = sum(k.milliseconds for k in kernels), sum(k.launches for k in kernels)
    yield f"  {variant}: {total:.3f} ms a step, in {launches:.0f} launches"
    shown, rest = kernels[:SHOWN_KERNELS], kernels[SHOWN_KERNELS:]
    if rest:
        sums = sum(k.launches for k in rest), sum(k.milliseconds for k in rest)
        shown.append(Kernel(f"{len(rest)} others", *sums))
    for name, count, time in shown:
        yield f"  {time:10.3f} ms {time / (total or 1):4.0%} {count:4.0f} x  {name[:_KERNEL_WIDTH]}"


def lines(case: str, outcome: Outcome) -> Iterator[str]:
    result, name = outcome.result, case.ljust(_NAME_WIDTH)
    if result is None:
        yield f"{name}  FAILED\n{outcome.failure}"
    elif "skipped" in result.figures:
        yield f"{name}  skipped: {result.figures['skipped']}"
    else:
        yield f"{_line(case, result.cells.values(), result)}  {_VERDICTS[result.accurate]}".rstrip()
    for variant, kernels in outcome.kernels.items():
        yield from _kernel_lines(variant, kernels)


def entry(suite: str, case: str, outcome: Outcome) -> dict[str, Any]:
    named = {"suite": suite, "case": case}
    if outcome.result is None:
        return named | {"failure": outcome.failure, "accurate": None}
    found: dict[str, Any] = named | outcome.result.figures | {"accurate": outcome.result.accurate}
    if outcome.seconds:
        found["harness"] = {"seconds": outcome.seconds, "turn_seconds": outcome.turn_seconds}
    if outcome.kernels:
        found["kernels"] = {n: [k._asdict() for k in own] for n, own in outcome.kernels.items()}
    return found
