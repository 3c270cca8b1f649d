"""open_epilogues: in a graph with a gradient inside, a TF32 matmul takes in the work after it.

    g = mm(x, w);  y = g * sigmoid(a)   ->   one kernel, which writes y, and g if that is read again

The derivatives of an activation come in many forms, and share their operands, so `affine` has no
kernel for them. Here Inductor writes them into the epilogue of a kernel of ours instead.
Near miss: a result that only sums and scatters read, which Inductor cannot put there.
"""

from typing import cast

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.motion import closure
from meshfuse.graph.traced import emit
from meshfuse.graph.values import is_row_major, same_shape, tensor
from meshfuse.kernels.runtime.limits import is_hopper_gpu
from meshfuse.ops.open_linear import open_linear
from meshfuse.passes import profit
from meshfuse.passes.after_autograd.edits import calls, replace
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten
_MATMULS = aten.mm.default, aten.addmm.default


def _is_bound_by_memory(call: Node) -> bool:
    *bias, x, weight = (tensor(cast(Node, each)) for each in call.args)
    (depth, width), rows = weight.shape, internals.size_hint(x.shape[0]) or 0
    return (
        isinstance(depth, int)
        and isinstance(width, int)
        and 0 < depth <= profit.EPILOGUE_MAX_DEPTH
        and width in profit.EPILOGUE_WIDTHS
        and rows * width * x.itemsize >= profit.EPILOGUE_MIN_BYTES
        and is_row_major(x)
        and all(same_shape(each.shape, [width]) for each in bias)
    )


def _has_epilogue(call: Node) -> bool:
    """Whether pointwise work on the result gives a tensor that has to be in memory."""

    def pointwise_readers(node: Node) -> list[Node]:
        return [
            user
            for user in node.users
            if torch.Tag.pointwise in getattr(user.target, "tags", ())
            and same_shape(tensor(user).shape, tensor(call).shape)
        ]

    later = closure(pointwise_readers(call), pointwise_readers)
    stored = (*_MATMULS, open_linear, "output")
    return any(user.target in stored for node in later for user in node.users)


def _emit_rounded(before: Node, weight: Node) -> Node:
    """The nearest TF32 numbers. A NaN's bits could carry over into its sign."""
    bits = emit(before, aten.view.dtype, weight, torch.int32)
    bits = emit(
        before, aten.bitwise_and.Scalar, emit(before, aten.add.Tensor, bits, 0x1000), -0x2000
    )
    nearest = emit(before, aten.view.dtype, bits, torch.float32)
    is_number = emit(before, aten.eq.Tensor, weight, weight)
    return emit(before, aten.where.self, is_number, nearest, weight)


def open_epilogues(context: TracedContext) -> None:
    if not context.has_gradient or not internals.allows_tf32():
        return
    for call in calls(context.module.graph, *_MATMULS):
        if tensor(call).dtype != torch.float32 or not is_hopper_gpu(tensor(call).device):
            continue
        if call.kwargs or not _is_bound_by_memory(call) or not _has_epilogue(call):
            continue
        *bias, x, right = call.args
        weight = _emit_rounded(call, emit(call, aten.permute.default, right, [1, 0]))
        replace(call, emit(call, open_linear, x, weight, *bias or [None]), call)
        context.note(call, "opened a matmul's epilogue to the work after it")
