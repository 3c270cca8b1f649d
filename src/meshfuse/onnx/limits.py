"""The sizes past which a model is refused."""

import math
from collections.abc import Sequence

from meshfuse.onnx.errors import ModelError

MAX_FILE_BYTES = 2 << 30  # protobuf's own; larger models keep their weights in other files
MAX_TENSOR_BYTES = 16 << 30
MAX_WEIGHT_BYTES = 64 << 30
MAX_RANK = 32
MAX_NODES = 100_000  # with functions inlined
MAX_FUNCTION_DEPTH = 64


def check_size(what: str, shape: Sequence[int], element_bytes: int) -> int:
    """The bytes of a tensor of this declared shape."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} has {len(shape):,} axes, past the limit of {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ModelError(f"{what} has a negative size: {list(shape)}")
    if math.prod(size or 1 for size in shape) * element_bytes > MAX_TENSOR_BYTES:
        raise ModelError(
            f"{what} has shape {list(shape)}, past the limit of {MAX_TENSOR_BYTES >> 30} GiB "
            "for one tensor"
        )
    return math.prod(shape) * element_bytes
