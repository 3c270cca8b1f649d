"""A BERT encoder as an ONNX file with random weights, node for node as exporters write one.

Norms and GELU are spelled out, a linear is `MatMul` and `Add`, and each `Reshape` takes its batch
and length from a `Shape`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

_OPSET, _IR_VERSION = 14, 7


@dataclass(frozen=True)
class Sizes:
    """By default, BERT-base's."""

    layers: int = 12
    width: int = 768
    heads: int = 12
    hidden: int = 3072
    vocabulary: int = 30522
    positions: int = 512


class _Encoder:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, sizes: Sizes, dtype: type[np.floating[Any]]) -> None:
        self.sizes, self.dtype, self.random = sizes, dtype, np.random.default_rng(0)
        self.code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: float | list[int]) -> str:
        array = np.array(value, self.dtype if isinstance(value, float) else np.int64)
        return self.node("Constant", value=numpy_helper.from_array(array))

    def weight(self, *shape: int, mean: float = 0.0) -> str:
        array = self.random.standard_normal(shape, np.float32) * 0.02 + mean
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array.astype(self.dtype), name))
        return name

    def size(self, x: str, axis: int) -> str:
        size = self.node("Gather", self.node("Shape", x), self.constant(axis))
        return self.node("Unsqueeze", size, self.constant([0]))

    def reshape(self, x: str, *last: int) -> str:
        sizes = self.size(x, 0), self.size(x, 1), *(self.constant([size]) for size in last)
        return self.node("Reshape", x, self.node("Concat", *sizes, axis=0))

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.weight(inputs, outputs))
        return self.node("Add", self.weight(outputs), product)

    def norm(self, x: str) -> str:
        centred = self.node("Sub", x, self.node("ReduceMean", x, axes=[-1]))
        variance = self.node("ReduceMean", self.node("Pow", centred, self.constant(2.0)), axes=[-1])
        spread = self.node("Sqrt", self.node("Add", variance, self.constant(1e-5)))
        scale, bias = self.weight(self.sizes.width, mean=1), self.weight(self.sizes.width)
        return self.node("Add", self.node("Mul", self.node("Div", centred, spread), scale), bias)

    def gelu(self, x: str) -> str:
        gate = self.node("Erf", self.node("Div", x, self.constant(math.sqrt(2))))
        gated = self.node("Mul", x, self.node("Add", gate, self.constant(1.0)))
        return self.node("Mul", gated, self.constant(0.5))

    def attention(self, x: str, mask: str) -> str:
        width, heads = self.sizes.width, self.sizes.heads
        q, k, v = (
            self.node(
                "Transpose",
                self.reshape(self.linear(x, width, width), heads, width // heads),
                perm=order,
            )
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.node(
            "Div", self.node("MatMul", q, k), self.constant(math.sqrt(width / heads))
        )
        weights = self.node("Softmax", self.node("Add", scores, mask), axis=-1)
        mixed = self.node("Transpose", self.node("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.linear(self.reshape(mixed, width), width, width)

    def embedding(self, tokens: str) -> str:
        sizes = self.sizes
        words = self.node("Gather", self.weight(sizes.vocabulary, sizes.width), tokens)
        numbers = self.constant(list(range(sizes.positions)))
        positions = self.node("Slice", numbers, self.constant([0]), self.size(tokens, 1))
        places = self.node("Gather", self.weight(sizes.positions, sizes.width), positions)
        return self.norm(self.node("Add", words, places))

    def encode(self, tokens: str, present: str) -> str:
        width, hidden = self.sizes.width, self.sizes.hidden
        keys = self.node("Unsqueeze", present, self.constant([1, 2]))
        absent = self.node("Sub", self.constant(1.0), self.node("Cast", keys, to=self.code))
        mask = self.node("Mul", absent, self.constant(float(np.finfo(self.dtype).min)))
        x = self.embedding(tokens)
        for _ in range(self.sizes.layers):
            x = self.norm(self.node("Add", self.attention(x, mask), x))
            update = self.linear(self.gelu(self.linear(x, width, hidden)), hidden, width)
            x = self.norm(self.node("Add", update, x))
        return x


def encoder(sizes: Sizes, dtype: type[np.floating[Any]]) -> ModelProto:
    """It takes `input_ids` and `attention_mask`, of any batch and length."""
    builder, names, axes = (
        _Encoder(sizes, dtype),
        ("input_ids", "attention_mask"),
        ["batch", "length"],
    )
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, axes) for name in names]
    result = builder.encode(*names)
    output = helper.make_tensor_value_info(result, builder.code, [*axes, sizes.width])
    graph = helper.make_graph(builder.nodes, "encoder", inputs, [output], builder.weights)
    opset = helper.make_opsetid("", _OPSET)
    return helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)
