"""Which results each table of the docs shows, and the single figures in their sentences."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from figures.libraries import libraries
from figures.markdown import TIMES, Cell, Writer, figure, flagged, grid, number, ratio
from figures.results import Entry, Results
from meshfuse.bench import products, transformer

GIB = 2**-30
SPEED = number("speedup", ".2f", unit=TIMES)


def table(
    suite: str,
    columns: Mapping[str, Cell],
    only: Sequence[str] = ("*",),
    without: str = "",
    heading: str = "Case",
) -> Writer:
    """A row for each case that matches a pattern of `only`, and not the pattern `without`."""

    def is_shown(case: str) -> bool:
        return any(fnmatchcase(case, each) for each in only) and not fnmatchcase(case, without)

    def write(results: Results) -> str:
        entries = [e for (own, case), e in results.items() if own == suite and is_shown(case)]
        rows = [
            [flagged(entry["case"], entry), *(cell(entry) for cell in columns.values())]
            for entry in entries
        ]
        return grid([heading, *columns], rows, entries)

    return write


def speeds(suite: str, heading: str, rows: Mapping[str, str], columns: Mapping[str, str]) -> Writer:
    """The speed over stock in each cell. A column's value fills the gap in a row's case name."""

    def write(results: Results) -> str:
        lines = []
        entries: list[Entry] = []
        for label, start in rows.items():
            found = [results.get((suite, start.format(end)), {}) for end in columns.values()]
            lines.append([label, *(flagged(SPEED(entry), entry) for entry in found)])
            entries += filter(None, found)
        return grid([heading, *columns], lines, entries)

    return write


def single(suite: str, case: str, cell: Cell) -> Writer:
    return lambda results: cell(results[suite, case])


def _a_layer(variant: str) -> Cell:
    def cell(entry: Entry) -> str:
        return number(f"{variant}.milliseconds", scale=1 / (entry.get("layers") or 1))(entry)

    return cell


def _speed(entry: Entry) -> str:
    return SPEED(entry) or ratio("stock.milliseconds", "meshfuse.milliseconds", TIMES)(entry)


def _step_milliseconds(entry: Entry) -> str:
    return number("milliseconds")(entry) or number("seconds", scale=1e3)(entry)


def _percent_over_floor(entry: Entry) -> str:
    return f"{figure(entry, 'ours_over_floor') - 1:.0%}"


TIMED = {
    "Eager ms": _a_layer("eager"),
    "Stock ms": _a_layer("stock"),
    "meshfuse ms": _a_layer("meshfuse"),
    "Speed": _speed,
}
COMPARED = TIMED | {
    "Stock GiB": number("stock.peak_bytes", scale=GIB),
    "meshfuse GiB": number("meshfuse.peak_bytes", scale=GIB),
}
COLD = {
    "Stock s": number("stock_seconds", ".1f"),
    "meshfuse s": number("meshfuse_seconds", ".1f"),
    "Of stock's": ratio("meshfuse_seconds", "stock_seconds"),
}
ANEMOI = {
    "anemoi ms": _a_layer("anemoi"),
    "Over anemoi": ratio("anemoi.milliseconds", "meshfuse.milliseconds", TIMES),
}
FLEX = {
    "flex_attention ms": number("milliseconds.flex"),
    "meshfuse ms": number("milliseconds.ours"),
    "Speed": SPEED,
}
NORMS = {
    "Eager over floor": number("eager_over_floor", ".2f"),
    "Stock over floor": number("stock_over_floor", ".2f"),
    "meshfuse over floor": number("ours_over_floor", ".2f"),
    "Speed": SPEED,
    "Worst shape, against the faster of the two": number("worst_of_the_best", ".2f", unit=TIMES),
}
RANKS = {
    "Neighbours": number("ours.neighbours", "d"),
    "Sent a stage, MB": number("ours.halo_bytes", ".2f", 1e-6),
    "Set-up, s": number("ours.setup_seconds", ".2f"),
    "Stock calls": number("stock.calls", "d"),
    "meshfuse calls": number("ours.calls", "d"),
    "Stock compile, s": number("stock.compile_seconds", ".1f"),
    "meshfuse compile, s": number("ours.compile_seconds", ".1f"),
    "Stock ms": number("stock.milliseconds", ".2f"),
    "meshfuse ms": number("ours.milliseconds", ".2f"),
}
MINILM = {
    "Eager ms": number("milliseconds.eager"),
    "Stock ms": number("milliseconds.stock"),
    "meshfuse ms": number("milliseconds.ours"),
    "ONNX Runtime ms": number("milliseconds.ORT"),
    "Largest difference from it": number("error", ".1e"),
}
MICROSECONDS = {
    "Stock µs": number("milliseconds.stock", scale=1e3),
    "meshfuse µs": number("milliseconds.ours", scale=1e3),
    "Speed": SPEED,
}
SOLVER = TIMED | {
    "ns a node": number("ns_a_node", ".2f"),
    "Over the floor": number("over_floor", ".0f"),
}
STEPS = {"ms": _step_milliseconds, "GiB": number("peak_bytes", ".1f", GIB)}
LINEARS = {
    f" {TIMES} ".join(f"{size:,}" for size in shape): " x ".join(map(str, shape)) + ", {}"
    for shape in products.ALIGNED + products.ODD
}
ACTIVATIONS = {
    "ReLU": "relu",
    "SiLU": "silu",
    "erf GELU": "gelu",
    "ReLU, training": "relu, training",
    "SiLU, training": "silu, training",
}
_UNCOMPILED = "norm", "an uncompiled call, 64 x 512"
_GROWTH = "dg", "calls for each extra neighbour"

WRITERS: dict[str, Writer] = {
    "processor": table("processor", COMPARED, without="cold compile*"),
    "processor, cold": table("processor", COLD, ["cold compile*"]),
    "layers": table("layers", COMPARED),
    "cpu": table("cpu", COMPARED),
    "networks": table("networks", COMPARED | ANEMOI),
    "compile": table("compile", COLD),
    "widths": table("widths", COMPARED),
    "masks": table("masks", COMPARED, without="*flex_attention*"),
    "flex": table("masks", FLEX, ["over flex_attention*"]),
    "graphcast": table("graphcast", STEPS, without="a plain network*"),
    "graphcast, plain": table("graphcast", COMPARED, ["a plain network*"]),
    "norm": table("norm", NORMS, ["tall*", "sweep*"], heading="Shapes"),
    "affine": speeds("affine", f"Rows {TIMES} inputs {TIMES} outputs", LINEARS, ACTIVATIONS),
    "matmul": table("matmul", MICROSECONDS),
    "transformer": table("transformer", COMPARED, without="generate*"),
    "generate": speeds(
        "transformer",
        "Batch",
        {dtype: "generate, {}, " + dtype for dtype in ("float32", "float16")},
        {str(batch): str(batch) for batch in transformer.BATCHES},
    ),
    "onnx": table("onnx", COMPARED, ["encoder*"]),
    "MiniLM": table("onnx", MINILM, ["MiniLM*"]),
    "boundaries": table("dg", TIMED, ["* neighbours*"]),
    "boundaries, cold": table("dg", {"s": number("seconds", ".1f")}, ["cold compile*"]),
    "solver": table("dg", SOLVER, ["Euler*"]),
    "scaling": table("scaling", RANKS),
    "libraries": libraries,
    "copy TB/s": single("norm", "copy", number("bytes_a_second", ".1f", 1e-12)),
    "uncompiled norm": single(*_UNCOMPILED, number("milliseconds.ours", ".1f", 1e3)),
    "PyTorch's norm": single(*_UNCOMPILED, number("milliseconds.eager", ".1f", 1e3)),
    "calls captured": single(*_GROWTH, number("captured", ".0f")),
    "calls rewritten": single(*_GROWTH, number("rewritten", ".1f")),
    "processor memory": single(
        "processor", "bfloat16, training", ratio("meshfuse.peak_bytes", "stock.peak_bytes")
    ),
    "GraphCast step": single("graphcast", "one step", number("milliseconds", ".1f")),
    "norm over floor": single("norm", "tall, bfloat16", _percent_over_floor),
    "norm speed": single("norm", "sweep, float32", number("speedup", ".2f")),
}
