"""The suites behind `meshfuse bench`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from meshfuse.bench import dg, library_suite, message_passing, norm, products, transformer
from meshfuse.bench.results import Result
from meshfuse.extras import MissingExtraError, require_extra


@dataclass(frozen=True)
class Suite:
    about: str
    run: Callable[[dict[str, Any]], Iterator[Result]]  # takes Inductor's options
    needs_gpu: bool = True
    extra: tuple[str, ...] = ()  # its name, and the modules that are needed of it

    def why_cannot_run(self) -> str | None:
        if self.needs_gpu and not torch.cuda.is_available():
            return "it needs a GPU, and PyTorch sees none"
        try:
            if self.extra:
                require_extra(*self.extra)
        except MissingExtraError as error:
            return str(error)
        return None


def _graphcast(options: dict[str, Any]) -> Iterator[Result]:
    from meshfuse.bench import graphcast

    return graphcast.run(graphcast.PUBLISHED, options)


def _onnx(options: dict[str, Any]) -> Iterator[Result]:
    from meshfuse.bench import onnx

    return onnx.run(options)


def _scaling(_options: dict[str, Any]) -> Iterator[Result]:
    from meshfuse.bench import scaling

    return scaling.run()


SUITES = {
    "processor": Suite("GraphCast's layers; ms a layer", partial(message_passing.run, "processor")),
    "layers": Suite(
        "where there is little to gain; ms a layer", partial(message_passing.run, "layers")
    ),
    "cpu": Suite("ms a layer", partial(message_passing.run, "cpu"), needs_gpu=False),
    "norm": Suite("LayerNorm, forward and backward", norm.run),
    "affine": Suite("a linear and its activation, float16", products.affine),
    "matmul": Suite("products with permutations and scales", products.matmul),
    "transformer": Suite(
        "Hugging Face's models", transformer.run, extra=("transformers", "transformers")
    ),
    "onnx": Suite("imported models, inference", _onnx, needs_gpu=False, extra=("onnx", "onnx")),
    "libraries": Suite("other people's models, training", library_suite.run),
    "dg": Suite(
        "many boundaries, and the solver", dg.run, extra=("dg", "meshio", "modepy", "scipy")
    ),
    "scaling": Suite(
        "one simulated rank of the solver; ms a step",
        _scaling,
        extra=("dg,distributed", "meshio", "modepy", "pymetis", "scipy"),
    ),
    "graphcast": Suite(
        "0.25°, 37 levels, bfloat16",
        _graphcast,
        extra=("distributed,graphcast", "pymetis", "scipy", "xarray", "netCDF4"),
    ),
}
