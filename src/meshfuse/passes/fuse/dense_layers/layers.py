"""A linear, or what `split_linear` has left of one, as a step of a row program."""

from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.arguments import arguments_of
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import Linear, as_concatenation, as_linear, uncast
from meshfuse.graph.values import row_width, tensor
from meshfuse.ops.copies import snapshot
from meshfuse.ops.sum_terms import sum_terms
from meshfuse.passes.fuse.messages.steps import Kind, Step
from meshfuse.rows.dense.stages import weight_bytes
from meshfuse.rows.program import dtype_name


@dataclass(frozen=True)
class Product:
    """One matmul of a layer. Its input is the concatenation of `pieces`, which is never built."""

    linear: Linear
    pieces: tuple[Node, ...]
    skipped: tuple[Node, ...]  # the casts and the concatenation

    @property
    def is_copied(self) -> bool:
        """Whether eager's backward reads a copy, so that the program may write to the pieces."""
        return bool(self.skipped)


@dataclass
class Layer(Step):
    """The sum of its products and its addends: gathered rows, and the bias."""

    products: list[Product] = field(default_factory=list)
    addends: list[Node] = field(default_factory=list)
    dtype: torch.dtype = torch.float32

    @property
    def between(self) -> list[Node]:
        return [node for product in self.products for node in product.skipped]

    @property
    def weights(self) -> list[Node]:
        return [product.linear.weight for product in self.products]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of the weight of each piece."""
        return [
            (row_width(p.linear.node), row_width(piece))
            for p in self.products
            for piece in p.pieces
        ]

    @property
    def bytes_on_chip(self) -> int:
        return sum(weight_bytes(*shape, dtype_name(self.dtype)) for shape in self.shapes)


def _uncast(node: Node, dtype: torch.dtype, effects: Effects) -> Node | None:
    """What `node` converts to the layer's dtype, which the kernel does itself."""
    is_snapshot = internals.is_operator(node.target, snapshot)
    source = node.all_input_nodes[0] if is_snapshot else uncast(node, effects)
    is_kept = source and not effects.is_overwritten(source) and tensor(source).itemsize in (2, 4)
    return source if is_kept and tensor(node).dtype == dtype else None


def _product(linear: Linear, effects: Effects) -> Product:
    dtype, x, skipped = tensor(linear.node).dtype, linear.x, []
    if source := _uncast(x, dtype, effects):
        x, skipped = source, [x]
    pieces, axis = as_concatenation(x, effects) or ([], 0)
    if pieces and axis == tensor(x).ndim - 1 and all(map(row_width, pieces)):
        skipped.append(x)
    else:
        pieces = [x]
    if not all(effects.same_mode(node, linear.node) for node in skipped):
        pieces, skipped = [linear.x], []
    weight = _uncast(linear.weight, dtype, effects)
    if weight and effects.same_mode(linear.weight, linear.node):
        linear = replace(linear, weight=weight)
    return Product(linear, tuple(pieces), tuple(skipped))


def as_layer(node: Node, effects: Effects) -> Layer | None:
    if linear := as_linear(node, effects):
        linears, gathered, bias = [linear], [], linear.bias
    elif node.target is sum_terms:
        terms = arguments_of(node)
        pairs = zip(terms["inputs"], terms["weights"], strict=True)
        linears = [Linear(node, x, weight, None, False) for x, weight in pairs]
        gathered, bias = terms["gathered"], terms["bias"]
    else:
        return None
    products, axis = [_product(each, effects) for each in linears], tensor(node).ndim - 2
    rows = dict.fromkeys([*(piece for each in products for piece in each.pieces), *gathered], axis)
    if bias and (source := _uncast(bias, tensor(node).dtype, effects)):
        bias = source if effects.same_mode(bias, node) else bias
    biases = [] if bias is None else [bias]
    parameters, addends = dict.fromkeys(biases, 1), [*gathered, *biases]
    return Layer(
        Kind.DENSE,
        axis,
        rows,
        parameters,
        products=products,
        addends=addends,
        dtype=tensor(node).dtype,
    )
