"""Imported ONNX models: an encoder of BERT's size on a GPU, and MiniLM beside ONNX Runtime."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from meshfuse.bench.cases import Case, Needs
from meshfuse.bench.comparing import beside_stock
from meshfuse.bench.job import Job
from meshfuse.bench.onnx_encoder import Sizes, encoder
from meshfuse.bench.results import Result, skipped
from meshfuse.diagnostics.measure import Step, median_milliseconds
from meshfuse.extras import MissingExtraError, require_extra
from meshfuse.onnx import load

BERT = Sizes()
MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
TOLERANCE = 1e-4  # from ONNX Runtime, in any element
SECONDS_A_ROUND = 2.0
_WORDS = 100  # which every vocabulary has


def _sentences(batch: int, length: int, words: int, device: str) -> dict[str, Tensor]:
    """Each fills at least half of its row, and the rest is padding."""
    torch.manual_seed(0)
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return {
        "input_ids": torch.randint(words, (batch, length), device=device),
        "attention_mask": (torch.arange(length) < lengths).to(device, torch.int64),
    }


def imported_encoder(sizes: Sizes, batch: int, length: int, device: str, job: Job) -> Result:
    """Inference in float16. Both compilers get the same imported module."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "encoder.onnx"
        path.write_bytes(encoder(sizes, np.float16).SerializeToString())
        model = load(path).to(device)
    inputs = _sentences(batch, length, sizes.vocabulary, device)
    with torch.no_grad():
        return beside_stock(job, model, (), inputs)


def _runtime_step(path: Path, inputs: dict[str, Tensor], *, optimised: bool) -> Step:
    import onnxruntime

    settings, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    settings.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    )
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise take the cores from whatever is timed next.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    return partial(session.run, None, {name: value.numpy() for name, value in inputs.items()})


def beside_runtime(path: Path, batch: int, length: int, job: Job) -> Result:
    """A text encoder on the CPU. ONNX Runtime is timed with its optimiser, and judges without."""
    model, given = load(path), _sentences(batch, length, _WORDS, "cpu")
    inputs = {n: given.get(n, torch.zeros_like(given["input_ids"])) for n in model.input_names}
    torch.compiler.reset()
    steps: dict[str, Step] = {"eager": partial(model, **inputs)}
    for variant, backend in (("stock", "inductor"), ("ours", "meshfuse")):
        compiled = torch.compile(model, backend=backend, fullgraph=True, options=job.options)
        steps[variant] = partial(compiled, **inputs)
    steps["ORT"] = _runtime_step(path, inputs, optimised=True)
    with torch.no_grad():
        job.prepare({variant: steps[variant] for variant in ("stock", "ours")})
        results = {variant: step()[0] for variant, step in steps.items()}
        medians = median_milliseconds([*steps.values()], torch.device("cpu"), SECONDS_A_ROUND)
        job.profile(steps, torch.device("cpu"))
    times = dict(zip(steps, medians, strict=True))
    expected = _runtime_step(path, inputs, optimised=False)()[0]
    error = float(np.abs(results["ours"].numpy() - expected).max())
    speed, over_runtime = (times[peer] / times["ours"] for peer in ("stock", "ORT"))
    cells = {f"{variant} ms": f"{time:.1f}" for variant, time in times.items()}
    cells |= {"speed": f"{speed:.2f}x", "over ORT": f"{over_runtime:.2f}x", "error": f"{error:.1e}"}
    figures = {
        "milliseconds": times,
        "speedup": speed,
        "over_runtime": over_runtime,
        "error": error,
    }
    return Result(cells, figures, error <= TOLERANCE)


def fetch_minilm() -> Path:
    require_extra("onnx-bench", "huggingface_hub", "onnxruntime")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(*MINILM))


def minilm(batch: int, length: int, job: Job) -> Result:
    try:
        path = fetch_minilm()
    except (MissingExtraError, OSError) as error:  # the hub's errors are OSErrors
        return skipped(str(error))
    return beside_runtime(path, batch, length, job)


def cases() -> list[Case]:
    on_gpu = partial(imported_encoder, BERT, 64, 128, "cuda")
    return [
        Case("encoder, 64 x 128, float16", on_gpu, Needs(gpu=True)),
        *(
            Case(f"MiniLM, {batch} x {length}, CPU", partial(minilm, batch, length))
            for batch, length in ((1, 32), (8, 128))
        ),
    ]
