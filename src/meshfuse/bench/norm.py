"""LayerNorm, forward and backward, over many shapes and against the memory floor."""

import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse import ops
from meshfuse.bench.cases import Case, Summary
from meshfuse.bench.contest import compiled_variants, race
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.bench.timing import copy_bandwidth
from meshfuse.diagnostics.explain import explain
from meshfuse.diagnostics.measure import wall_seconds
from meshfuse.ops.functional.dispatch import MIN_EAGER_BYTES

Shape = tuple[int, int]
Norm = Callable[[Tensor, Tensor, Tensor], Tensor]

# The edges and nodes of mesh models.
TALL = [(m, n) for n in (256, 384, 512) for m in (1626240, 327660, 40962, 542080, 814540)]
SWEEP = [
    *((32, 32), (64, 32), (256, 128), (512, 1024), (1024, 2048), (2048, 2048), (4096, 16384)),
    *((70000, 64), (131072, 512), (1000, 520), (4005, 4005), (10000, 1000), (1024, 10000)),
    *((8192, 4096), (10000, 10000), (3072, 10000), (6144, 10000), (1024, 20000), (512, 1536)),
    *((512, 6144), (512, 10240), (1000, 1000), (2000, 2000), (10240, 10240), (384, 128)),
    *((2048, 1024), (267, 513), (67, 123479), (1024, 123479), (2048, 66679)),
    *((m, n) for n in (256, 512, 1024, 2048, 3072) for m in (200, 1000, 6000, 6272)),
]
GROUPS = [
    ("tall", TALL, torch.float32),
    ("tall", TALL, torch.bfloat16),
    ("sweep", SWEEP, torch.float32),
    ("sweep", SWEEP, torch.float16),
]
PASSES = 5  # the input twice, the output, and two gradients
_LIGER_WIDEST = 65536


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _variants(width: int, options: dict[str, Any]) -> dict[str, Norm]:
    variants = compiled_variants(layer_norm, options)
    if importlib.util.find_spec("liger_kernel") and width <= _LIGER_WIDEST:
        function = importlib.import_module("liger_kernel.ops.layer_norm").LigerLayerNormFunction
        variants["liger"] = lambda x, weight, bias: function.apply(x, weight, bias, 1e-5)
    return variants


def measure(shape: Shape, dtype: torch.dtype, device: torch.device, job: Job) -> Result:
    torch.manual_seed(0)
    sizes = (shape, shape[1:], shape[1:], shape)
    *operands, grad = (torch.randn(size, device=device, dtype=dtype) for size in sizes)
    leaves = [operand.detach().requires_grad_() for operand in operands]
    is_fused = "norm" in job.when_memory_allows(lambda: explain(layer_norm, leaves)).applied
    times, error, accurate = race(job, _variants(shape[1], job.options), leaves, grad)
    floor = 1e3 * PASSES * grad.nbytes / copy_bandwidth(device)

    names = ("eager", "stock", "liger", "ours")
    cells = {f"{name} µs": f"{1e3 * times[name]:.1f}" if name in times else "-" for name in names}
    cells["speed"] = f"{times['stock'] / times['ours']:.2f}x"
    cells["of the best"] = f"{min(times['eager'], times['stock']) / times['ours']:.2f}x"
    cells["over floor"] = f"{times['ours'] / floor:.2f}"
    precision = str(dtype).removeprefix("torch.")
    figures = {"rows": shape[0], "width": shape[1], "dtype": precision, "bytes": grad.nbytes}
    figures |= {"milliseconds": times, "floor_milliseconds": floor, "error": error}
    figures["fused"], cells["fused"] = is_fused, "yes" if is_fused else "NO"
    return Result(cells, figures, accurate)


def summary(results: list[Result]) -> Result:
    """Geometric means, and the worst shape."""
    times = [
        r.figures["milliseconds"] | {"floor": r.figures["floor_milliseconds"]} for r in results
    ]

    def ratio(above: str, below: str) -> float:
        return statistics.geometric_mean(each[above] / each[below] for each in times)

    figures = {
        f"{variant}_over_floor": ratio(variant, "floor") for variant in ("eager", "stock", "ours")
    }
    figures["speedup"] = ratio("stock", "ours")
    figures["worst_of_the_best"] = min(min(t["eager"], t["stock"]) / t["ours"] for t in times)
    cells = {key.replace("_", " "): f"{value:.2f}" for key, value in figures.items()}
    return Result(cells, figures, None)


def uncompiled_call(device: torch.device, rows: int, job: Job, calls: int = 200) -> Result:
    """By the wall clock. A small input goes to PyTorch's kernels, and a large one to ours."""
    sizes = (rows, 512), (512,), (512,)
    x, *vectors = (torch.randn(size, device=device, requires_grad=True) for size in sizes)

    job.when_memory_allows(lambda: ops.layer_norm(x, (512,), vectors[0], vectors[1]))
    job.wait_for_turn()

    def seconds(norm: Any) -> float:
        return wall_seconds(lambda: [norm(x, (512,), *vectors).shape for _ in range(calls)], device)

    rounds = [(seconds(F.layer_norm), seconds(ops.layer_norm)) for _ in range(15)]
    eager, ours = (1e3 * statistics.median(side) / calls for side in zip(*rounds, strict=True))
    cells = {
        "eager µs": f"{1e3 * eager:.1f}",
        "ours µs": f"{1e3 * ours:.1f}",
        "ratio": f"{ours / eager:.2f}",
    }
    return Result(cells, {"milliseconds": {"eager": eager, "ours": ours}}, None)


def copy(device: torch.device, job: Job) -> Result:
    job.wait_for_turn()
    bandwidth = copy_bandwidth(device)
    return Result({"TB/s": f"{bandwidth / 1e12:.2f}"}, {"bytes_a_second": bandwidth}, None)


def cases() -> list[Case | Summary]:
    device = torch.device("cuda")
    rows: list[Case | Summary] = [Case("copy", partial(copy, device))]
    for group, shapes, dtype in GROUPS:
        precision = str(dtype).removeprefix("torch.")
        names = [f"{count} x {width}, {precision}" for count, width in shapes]
        for name, shape in zip(names, shapes, strict=True):
            rows.append(Case(name, partial(measure, shape, dtype, device)))
        rows.append(Summary(f"{group}, {precision}", names, summary))
    for count in (64, MIN_EAGER_BYTES // (4 * 512)):
        name = f"an uncompiled call, {count} x 512"
        rows.append(Case(name, partial(uncompiled_call, device, count)))
    return rows
