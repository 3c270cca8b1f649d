"""`meshfuse.onnx.load`, and the module that it returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshfuse.files import PathLike
from meshfuse.onnx.errors import ModelError
from meshfuse.onnx.host import Place
from meshfuse.onnx.inputs import bind
from meshfuse.onnx.lowering import lower
from meshfuse.onnx.program import Program
from meshfuse.onnx.reading import check_weights, read_model
from meshfuse.onnx.structure import inlined
from meshfuse.onnx.support import check_support


class Model(nn.Module):
    """Each model has a subclass of its own, whose `forward` is its program."""

    _single: Tensor
    _half: Tensor

    def __init__(self, program: Program, weights: nn.Module) -> None:
        super().__init__()
        self._program, self.weights = program, weights
        self.input_names = tuple(name for name, _, _ in program.inputs)
        self.output_names = program.outputs
        # These follow `to`. Once they have one dtype, the module has been converted to it.
        for name, dtype in (("_single", torch.float32), ("_half", torch.float16)):
            self.register_buffer(name, torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    def _place(self) -> Place:
        dtype = self._single.dtype
        return Place(self._single.device, dtype if dtype == self._half.dtype else None)

    def _in_order(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """For names that a call cannot take, such as "self"."""
        return bind(self._program.inputs, (), inputs, self._place())

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._program,), self.__getstate__()


def _blank(program: Program) -> Model:
    return object.__new__(type("Model", (Model,), {"forward": program.function()}))


def load(path: PathLike) -> Model:
    """Read an ONNX file as a module on the CPU.

    The module takes the graph's inputs in order or by name, and returns a tuple of its outputs.
    Raises `ModelError` for a file that is damaged, too large or unsupported.
    """
    file = Path(path)
    try:
        proto = inlined(read_model(file))
        check_support(proto)
        check_weights(proto.graph)
        program, weights = lower(proto, file)
    except ModelError as error:
        raise ModelError(f"cannot load {str(path)!r}: {error}") from error.__cause__
    model = _blank(program)
    Model.__init__(model, program, weights)
    return model
