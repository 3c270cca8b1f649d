"""What a case reports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from meshfuse.diagnostics.compare import Comparison, Measurement


@dataclass(frozen=True)
class Result:
    cells: dict[str, str]  # for the table, by heading
    figures: dict[str, Any]  # for the JSON file
    accurate: bool | None  # None where there is no reference to judge by


def skipped(reason: str) -> Result:
    return Result({}, {"skipped": reason}, None)


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f}"


def compared(
    measured: Comparison, layers: int | None = None, peers: Mapping[str, Measurement] | None = None
) -> Result:
    """With `layers`, the table's times are for one. `peers` are other people's kernels."""
    variants = {"eager": measured.eager, "stock": measured.stock, "ours": measured.meshfuse}
    cells = {f"{n} ms": f"{v.milliseconds / (layers or 1):.2f}" for n, v in variants.items()}
    cells["speed"] = f"{measured.speedup:.2f}x"
    cells |= {f"{n} GiB": gibibytes(variants[n].peak_bytes) for n in ("stock", "ours")}
    errors = {n: variants[n].error for n in ("eager", "ours")}
    cells |= {f"{n} error": "-" if e is None else f"{e:.1e}" for n, e in errors.items()}
    figures = {"layers": layers, "speedup": measured.speedup, **asdict(measured)}
    for name, peer in (peers or {}).items():
        cells[f"{name} ms"] = f"{peer.milliseconds / (layers or 1):.2f}"
        cells[f"over {name}"] = f"{peer.milliseconds / measured.meshfuse.milliseconds:.2f}x"
        figures[name] = asdict(peer)
    return Result(cells, figures, measured.accurate)
