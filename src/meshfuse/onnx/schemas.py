"""What a node may have: how many inputs and outputs, and which attributes.

The `onnx` package defines the standard operators. Those that ONNX Runtime's optimisers write are
listed here, so that their files load without ONNX Runtime.
"""

from collections.abc import Mapping
from typing import NamedTuple

from onnx import AttributeProto, defs

FIRST_OPSET = 9
LAST_OPSET = 29  # the last whose definitions the operators were checked against


class Schema(NamedTuple):
    inputs: tuple[int, int]  # the least and the most
    outputs: tuple[int, int] = (1, 1)
    attributes: Mapping[str, int] = {}  # each with its type
    required: tuple[str, ...] = ()


def _attributes(**names: str) -> dict[str, int]:
    """From the names of each type, as in `INT="transA transB"`."""
    return {name: getattr(AttributeProto, kind) for kind in names for name in names[kind].split()}


_NORM = _attributes(INT="axis stash_type", FLOAT="epsilon")
_EPSILON = _attributes(FLOAT="epsilon")
_ATTENTION = _attributes(INT="num_heads unidirectional", FLOAT="mask_filter_value scale")
_PROJECTION = _attributes(
    INT="do_rotary past_present_share_buffer rotary_embedding_dim", INTS="qkv_hidden_sizes"
)
_CONVOLUTION = _attributes(
    INT="group",
    INTS="dilations kernel_shape pads strides",
    FLOATS="activation_params",
    STRING="activation auto_pad",
)
_GEMM = _attributes(
    INT="transA transB",
    FLOAT="alpha beta activation_alpha activation_beta activation_gamma",
    STRING="activation",
)
_MATMUL = _attributes(INT="transA transB transBatchA transBatchB", FLOAT="alpha")

_OF_THE_RUNTIME = {
    # These two are in ONNX's own domain, at any opset. ONNX took over the first in opset 17.
    "LayerNormalization": Schema((2, 3), (1, 3), _NORM),
    "SimplifiedLayerNormalization": Schema((2, 2), (1, 2), _NORM),
    "com.microsoft.Attention": Schema((2, 7), (1, 2), _ATTENTION | _PROJECTION, ("num_heads",)),
    "com.microsoft.BiasGelu": Schema((2, 2)),
    "com.microsoft.EmbedLayerNormalization": Schema(
        (7, 9), (1, 3), _attributes(INT="mask_index_type", FLOAT="epsilon")
    ),
    "com.microsoft.FastGelu": Schema((1, 2)),
    "com.microsoft.FusedConv": Schema((2, 4), (1, 1), _CONVOLUTION, ("activation",)),
    "com.microsoft.FusedGemm": Schema((2, 3), (1, 1), _GEMM, ("activation",)),
    "com.microsoft.FusedMatMul": Schema((2, 2), (1, 1), _MATMUL),
    "com.microsoft.Gelu": Schema((1, 1)),
    "com.microsoft.MultiHeadAttention": Schema((1, 10), (1, 4), _ATTENTION, ("num_heads",)),
    "com.microsoft.QuickGelu": Schema((1, 1), (1, 1), _attributes(FLOAT="alpha")),
    "com.microsoft.SkipLayerNormalization": Schema((3, 5), (1, 4), _EPSILON),
    "com.microsoft.SkipSimplifiedLayerNormalization": Schema((3, 4), (1, 4), _EPSILON),
}


def schema_of(name: str, opset: int) -> Schema | None:
    """None if `opset` has no such operator, or a definition that the importer does not follow.

    Before the first opset, an operator counts if it had its later definition already.
    """
    if "." in name:
        return _OF_THE_RUNTIME.get(name)
    if not 0 < opset <= defs.onnx_opset_version():
        return None
    if not defs.has(name, opset):
        return _OF_THE_RUNTIME.get(name)
    schema, later = (defs.get_schema(name, each) for each in (opset, max(opset, FIRST_OPSET)))
    if schema.since_version > LAST_OPSET or schema.since_version != later.since_version:
        return None
    return Schema(
        (schema.min_input, schema.max_input),
        (schema.min_output, schema.max_output),
        {key: int(each.type) for key, each in schema.attributes.items()},  # type: ignore[call-overload]
        tuple(key for key, attribute in schema.attributes.items() if attribute.required),
    )
