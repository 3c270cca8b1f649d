"""Reading a model's file and its tensors, which are checked before anything is allocated."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from torch import Tensor

from meshfuse.onnx.dtypes import DTYPES, code_name
from meshfuse.onnx.errors import ModelError
from meshfuse.onnx.limits import MAX_FILE_BYTES, MAX_WEIGHT_BYTES, check_size


def read_model(path: Path) -> ModelProto:
    """Without its external data."""
    size = path.stat().st_size
    if not path.is_file():
        raise ModelError("it is not a file")
    if size > MAX_FILE_BYTES:
        raise ModelError(f"it has {size:,} bytes, past the limit of {MAX_FILE_BYTES >> 30} GiB")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ModelError("it is truncated, or is not an ONNX model") from error
    if not model.graph.output or not model.opset_import:
        raise ModelError("it is truncated, or is not an ONNX model: it has no outputs or no opset")
    return model


def branches(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and all those inside its nodes."""
    yield graph
    for node in graph.node:
        for branch in branches(node):
            yield from graphs_in(branch)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    for part in graphs_in(graph):
        yield from part.initializer
        yield from (a.t for node in part.node for a in node.attribute if a.HasField("t"))


def _declared_bytes(proto: TensorProto) -> int:
    if proto.data_type not in DTYPES:
        raise ModelError(f"tensor {proto.name!r} has the type {code_name(proto.data_type)}")
    return check_size(f"tensor {proto.name!r}", proto.dims, DTYPES[proto.data_type].itemsize)


def check_weights(graph: GraphProto) -> None:
    if (total := sum(map(_declared_bytes, tensors_in(graph)))) > MAX_WEIGHT_BYTES:
        raise ModelError(
            f"its tensors have {total:,} bytes, past the limit of {MAX_WEIGHT_BYTES >> 30} GiB"
        )


def _external_file(name: str, location: str, model: Path) -> Path:
    # A hub's cache holds links to both files, whose targets then share another folder.
    folders = model.parent.resolve(), model.resolve().parent
    if isinstance(location, str) and "\0" not in location and not Path(location).is_absolute():
        file = Path(os.path.realpath(model.parent / location))
        if ".." not in Path(location).parts and any(map(file.is_relative_to, folders)):
            if not os.path.isfile(file):  # which no loop of links or long name makes raise
                raise ModelError(f"the data of tensor {name!r}, {location!r}, is missing")
            return file
    raise ModelError(f"the data of tensor {name!r}, {location!r}, is outside the model's folder")


def _external_bytes(proto: TensorProto, model: Path) -> NDArray[np.uint8]:
    size, entries = _declared_bytes(proto), {e.key: e.value for e in proto.external_data}
    location = entries.get("location", "")
    file = _external_file(proto.name, location, model)
    where = f"the data of tensor {proto.name!r} in {location!r}"
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    except ValueError as error:
        raise ModelError(f"{where} has an offset or a length that is not a number") from error
    if length != size:
        raise ModelError(f"{where} has {length:,} bytes, and its shape needs {size:,}")
    if not 0 <= offset <= file.stat().st_size - size:
        raise ModelError(f"{where} is not all there: the file is truncated")
    return np.fromfile(file, np.uint8, size, offset=offset)


def _from_bytes(data: NDArray[Any], dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Through bytes, since PyTorch takes no bfloat16 or float8 from NumPy."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data.reshape(-1).view(np.uint8)
    return tensor


def read_tensor(proto: TensorProto, model: Path) -> Tensor:
    if proto.data_location == TensorProto.EXTERNAL:
        return _from_bytes(_external_bytes(proto, model), DTYPES[proto.data_type], proto.dims)
    try:
        array = numpy_helper.to_array(proto)
    except ValueError as error:
        raise ModelError(
            f"the data of tensor {proto.name!r} does not fit its shape {list(proto.dims)}"
        ) from error
    return _from_bytes(array, DTYPES[proto.data_type], proto.dims)
