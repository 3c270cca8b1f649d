"""Hugging Face's Marian and BERT with random weights, unchanged."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshfuse.bench.cases import Case
from meshfuse.bench.comparing import CUDA_GRAPHS, beside_stock
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.diagnostics.measure import Step, median_milliseconds

# The size of an OPUS-MT model.
MARIAN = {
    "d_model": 512,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_ffn_dim": 2048,
    "activation_function": "swish",
    "vocab_size": 58101,
}
BATCHES = [1 << power for power in range(9)]
LENGTH = 32  # of a sentence, and of its translation


def _model(kind: str, head: str, settings: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**settings)
    return getattr(transformers, kind + head)(config).to(device, dtype)


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size - 1, shape, device=model.device)


class _Field(nn.Module):
    """One field of a model's output, with the same tokens for each of `arguments`."""

    def __init__(self, model: nn.Module, field: str, *arguments: str) -> None:
        super().__init__()
        self.model, self.field, self.arguments = model, field, arguments

    def forward(self, tokens: Tensor) -> Any:
        return self.model(**dict.fromkeys(self.arguments, tokens))[self.field]


def forward(settings: dict[str, Any], batch: int, device: str, job: Job) -> Result:
    model = _model("Marian", "MTModel", settings, device, torch.half).eval()
    logits = _Field(model, "logits", "input_ids", "decoder_input_ids")
    with torch.no_grad():
        return beside_stock(job, logits, (_tokens(model, batch, LENGTH),), options=CUDA_GRAPHS)


def generate(
    settings: dict[str, Any], batch: int, device: str, dtype: torch.dtype, job: Job
) -> Result:
    """Greedy, with a static cache, for which `generate` compiles the decoding step itself."""
    torch.compiler.reset()
    models = [_model("Marian", "MTModel", settings, device, dtype).eval() for _ in range(3)]
    options = job.options | CUDA_GRAPHS
    compiler = partial(
        importlib.import_module("transformers").CompileConfig, mode=None, options=options
    )
    ways = [{"disable_compile": True}]
    ways += [{"compile_config": compiler(backend=name)} for name in ("inductor", "meshfuse")]
    how = {"cache_implementation": "static", "min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
    source = _tokens(models[0], batch, LENGTH)
    steps = [
        partial(model.generate, source, **how, **way)
        for model, way in zip(models, ways, strict=True)
    ]
    compiled: dict[str, Step] = {"stock": steps[1], "ours": steps[2]}
    job.prepare(compiled)
    for step in steps:  # this call records the CUDA graphs
        step()
    tokens = [step() for step in steps]
    eager, stock, ours = median_milliseconds(steps, torch.device(device))
    job.profile(compiled, torch.device(device))
    # With random weights the logits are nearly tied, so rounding changes some tokens.
    same = [float((each == tokens[0]).float().mean()) for each in tokens[1:]]
    times = {"eager": eager, "stock": stock, "ours": ours}
    cells = {f"{name} ms": f"{time:.1f}" for name, time in times.items()}
    cells |= {"speed": f"{stock / ours:.2f}x", "stock same": f"{same[0]:.0%}"}
    cells["ours same"] = f"{same[1]:.0%}"
    figures = {"milliseconds": times, "speedup": stock / ours, "tokens_as_eager": same}
    return Result(cells, figures, None)


def training(settings: dict[str, Any], batch: int, device: str, job: Job) -> Result:
    """Under autocast. Dropout is on, so there is no reference to judge the results by."""
    model = _model("Bert", "ForMaskedLM", settings, device, torch.float32).train()
    loss = _Field(model, "loss", "input_ids", "labels")
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        return beside_stock(job, loss, (_tokens(model, batch, 128),))


def cases() -> list[Case]:
    generation = [
        Case(
            f"generate, {batch}, {str(dtype).removeprefix('torch.')}",
            partial(generate, MARIAN, batch, "cuda", dtype),
        )
        for dtype in (torch.float32, torch.float16)
        for batch in BATCHES
    ]
    return [
        Case(f"Marian, 256 x {LENGTH} tokens", partial(forward, MARIAN, 256, "cuda")),
        Case("BERT, training, 64 x 128", partial(training, {}, 64, "cuda")),
        *generation,
    ]
