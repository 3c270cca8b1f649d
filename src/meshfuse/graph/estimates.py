"""Sizes that depend on data, guessed for the sake of deciding whether a rule pays.

The edges of a radius graph, or those that are left without self-loops, are not counted until the
graph runs. A guess only chooses between rewrites that are right at any size.
"""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.values import Size, example, tensor, tensors_in

NEIGHBOURS = 32  # of a point in a radius graph; PyTorch Geometric's default limit
UNKNOWN_SIZE = 1 << 20  # with nothing to go by, as for a size that `item()` reads


def _guess(maker: Node) -> int:
    """A mask along one axis is taken to keep everything. Any other call finds neighbours."""
    given = [t for node in maker.all_input_nodes for t in tensors_in(example(node)) if t.ndim]
    masks = [t for t in given if t.dtype == torch.bool]
    shapes = [[likely_size(size, maker) for size in t.shape] for t in masks or given]
    if not shapes:
        return UNKNOWN_SIZE
    found = NEIGHBOURS * max(map(max, shapes))
    return min(found, max(map(math.prod, shapes))) if masks else found


def likely_size(size: Size, near: Node, given: Sequence[tuple[Size, int]] = ()) -> int:
    """A size in the graph of `near`: that of the traced call, or else a guess.

    For another call, `given` has the values of the graph's symbolic inputs.
    """
    if not given and (known := internals.size_hint(size)) is not None:
        return known

    def value_of(symbol: object) -> int:
        makers = (node for node in near.graph.nodes if symbol in internals.new_sizes(node))
        return next(map(_guess, makers), UNKNOWN_SIZE)

    return internals.size_with(size, value_of, given)


def likely_elements(node: Node, axes: slice = slice(None)) -> int:
    """The number of elements along `axes` of a tensor, from `likely_size`."""
    return math.prod(likely_size(size, node) for size in tensor(node).shape[axes])
