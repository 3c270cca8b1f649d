"""The suite `masks`: attention under masks that are sparse, and under some that are not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask

from meshfuse.bench import weathernext2
from meshfuse.bench.cases import Case, Needs, Summary
from meshfuse.bench.comparing import beside_stock
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.diagnostics.measure import median_milliseconds

POINTS, WIDTH, HEADS, LAYERS = 16_384, 512, 8, 4


@dataclass(frozen=True)
class Forecast:
    level: int
    resolution: float
    hops: int
    layers: int
    dtype: torch.dtype = torch.bfloat16
    training: bool = False
    device: str = "cuda"

    def _build(self, **settings: Any) -> tuple[nn.Module, list[Any]]:
        geometry = self.level, self.resolution, self.hops, self.device
        model, given = weathernext2.build(*geometry, num_hidden_layers=self.layers, **settings)
        arguments = [each.to(self.dtype) if each.is_floating_point() else each for each in given]
        return weathernext2.Prediction(model.to(self.dtype)), arguments

    def measure(self, job: Job) -> Result:
        model, arguments = job.when_memory_allows(self._build)
        reference = torch.float32 if self.dtype.itemsize == 2 else torch.float64
        with torch.set_grad_enabled(self.training):
            return beside_stock(job, model, arguments, reference=reference)

    def measure_flex(self, job: Job) -> Result:
        """The model's own option under stock, with its block mask built once and not timed."""
        build = partial(self._build, attn_implementation="flex_attention")
        model, (fields, forcings, mask, noise) = job.when_memory_allows(build)
        blocks, _, queries, keys = mask.shape
        sizes = blocks, None, queries, keys, self.device
        blocked = torch.compile(create_block_mask)(lambda b, _, q, k: mask[b, 0, q, k], *sizes)
        compiled = torch.compile(model, options=job.options)

        def step() -> None:
            with torch.set_grad_enabled(self.training):
                prediction = compiled(fields, forcings, blocked, noise)
            if self.training:
                prediction.backward(torch.ones_like(prediction))

        job.prepare({"flex": step})
        [time] = median_milliseconds([step], torch.device(self.device))
        return Result({"flex_attention ms": f"{time:.2f}"}, {"milliseconds": time}, None)


class Block(nn.Module):
    """A transformer's layer, with the norms first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        widening, narrowing = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widening, nn.GELU(), narrowing)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, mask)
        return x


def within_radius(count: int, device: str) -> Tensor:
    """Random points of a square, in no order, of which 1% of the pairs are near enough."""
    points = torch.rand(count, 2, device=device)
    return torch.cdist(points, points) < 0.0578


def at_random(count: int, device: str) -> Tensor:
    return torch.rand(count, count, device=device) < 0.9


def causal(count: int, device: str) -> Tensor:
    return torch.ones(count, count, dtype=torch.bool, device=device).tril()


def points(
    masking: Callable[[int, str], Tensor], dtype: torch.dtype, count: int, device: str, job: Job
) -> Result:
    """A training step."""
    torch.manual_seed(0)
    model = Transformer(WIDTH, LAYERS).to(device, dtype)
    x = torch.randn(1, count, WIDTH, device=device, dtype=dtype)
    return beside_stock(job, model, (x, masking(count, device)), reference=torch.float32)


def _over_flex(results: list[Result]) -> Result:
    ours, flex = results[0].figures["meshfuse"]["milliseconds"], results[1].figures["milliseconds"]
    figures = {"milliseconds": {"flex": flex, "ours": ours}, "speedup": flex / ours}
    return Result({"over flex_attention": f"{flex / ours:.2f}x"}, figures, None)


def cases() -> list[Case | Summary]:
    coarse, needs = Forecast(5, 1, 16, 24), Needs(modules=("transformers",))
    forecasts = {
        "WeatherNext 2, 0.25°, bfloat16, inference": Forecast(6, 0.25, 32, 24),
        "WeatherNext 2, 1°, 8 layers, bfloat16, training": replace(coarse, layers=8, training=True),
        "WeatherNext 2, 1°, float32, inference": replace(coarse, dtype=torch.float32),
    }
    rows: list[Case | Summary] = []
    for name, forecast in forecasts.items():
        flex = Case(f"flex_attention: {name}", forecast.measure_flex, needs)
        rows += [Case(name, forecast.measure, needs), flex]
        rows.append(Summary(f"over {flex.name}", [name, flex.name], _over_flex))
    both = torch.bfloat16, torch.float32
    masks = [
        ("radius", within_radius, POINTS, both),
        ("dense", at_random, 8192, both),
        ("causal", causal, 8192, both),
        # In half precision 8,192 points are too few for a plan, and 12,288 are just enough.
        ("dense", at_random, 12_288, both[:1]),
        ("causal", causal, 12_288, both[:1]),
    ]
    for name, masking, count, dtypes in masks:
        for dtype in dtypes:
            label = f"{name}, {count:,} points, {str(dtype).removeprefix('torch.')}, training"
            rows.append(Case(label, partial(points, masking, dtype, count, "cuda")))
    return rows
