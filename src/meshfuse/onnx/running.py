"""What the commands do with a model: inputs from a file or made up, and outputs to a file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from meshfuse.archives import read_arrays, read_comment, write_archive
from meshfuse.files import PathLike
from meshfuse.onnx.dtypes import DTYPES, dtype_name
from meshfuse.onnx.errors import NODE_ERRORS, InputError
from meshfuse.onnx.limits import check_size
from meshfuse.onnx.program import Program
from meshfuse.onnx.reading import read_model, tensors_in
from meshfuse.outputs import check_output, stamp

DEFAULT_SIZE = 8


def _numpy_lacks(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 or (dtype.is_floating_point and dtype.itemsize == 1)


def read_inputs(program: Program, path: PathLike) -> dict[str, Tensor]:
    """Where NumPy lacks an input's dtype, the file holds float32."""
    narrow = {name: DTYPES[code] for name, code, _ in program.inputs if _numpy_lacks(DTYPES[code])}
    known, inputs = set(map(dtype_name, DTYPES.values())), {}
    for name, array in read_arrays(path, InputError).items():
        if array.dtype.name not in known:
            raise InputError(f"input {name!r} has the dtype {array.dtype}, which no model takes")
        inputs[name] = torch.from_numpy(array.astype(np.dtype(array.dtype.name), "C", copy=False))
        if name in narrow and array.dtype.name == "float32":
            inputs[name] = inputs[name].to(narrow[name])
    return inputs


def _external_files(model: Path) -> list[Path]:
    proto = read_model(model)
    tensors = [*tensors_in(proto.graph)]
    tensors += (a.t for f in proto.functions for node in f.node for a in node.attribute)
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return [model.parent / name for name in locations if name and isinstance(name, str)]


def check_outputs(program: Program, model: Path, inputs: Path, path: Path, overwrite: bool) -> str:
    """Refuse a `path` that may not be replaced. Returns the stamp for `write_outputs`.

    The problem is the same if the two files have the same names, as seen from the output, and the
    model has the same outputs. So a model may be exported again, and its inputs may be edited.
    """
    names = [os.path.relpath(file.absolute(), path.absolute().parent) for file in (model, inputs)]
    line = stamp("onnx run", *names, *program.outputs)

    def objection(earlier: Path) -> str | None:
        return None if read_comment(earlier) == line else "it is no result of this model and input"

    sources = [model, inputs, *(_external_files(model) if path.exists() else [])]
    check_output(path, objection, inputs=sources, overwrite=overwrite)
    return line


def write_outputs(program: Program, outputs: Sequence[Tensor], path: PathLike, line: str) -> None:
    arrays = [(y.float() if _numpy_lacks(y.dtype) else y).numpy(force=True) for y in outputs]
    write_archive(path, dict(zip(program.outputs, arrays, strict=True)), line)


def example_inputs(program: Program, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    """Zeros, which any index may be. `sizes` holds free sizes by name."""
    free = {size for *_, shape in program.inputs for size in shape or () if isinstance(size, str)}
    if unknown := sizes.keys() - free:
        raise InputError(f"no input has the free size {min(unknown)!r}; there are {sorted(free)}")
    inputs = {}
    for name, code, declared in program.inputs:
        if declared is None:
            raise InputError(f"input {name!r} declares no shape, so it needs an example")
        shape = [sizes.get(n, DEFAULT_SIZE) if isinstance(n, str) else n for n in declared]
        check_size(f"input {name!r}", shape, DTYPES[code].itemsize)
        inputs[name] = torch.zeros(shape, dtype=DTYPES[code])
    return inputs


@contextmanager
def naming_the_node(program: Program) -> Iterator[None]:
    """Around an eager call."""
    try:
        yield
    except NODE_ERRORS as error:
        if (node := program.failed_node(error.__traceback__)) is None:
            raise
        raise InputError(f"{node} fails on these inputs: {error}") from error
