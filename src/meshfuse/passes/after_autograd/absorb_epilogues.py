"""absorb_epilogues: our kernels take in work beside them that exists only after autograd.

    norm.out.to(half)                    ->   the norm writes that copy too
    sums.to(half)                        ->   the segment sum writes half precision
    grad + dy W [+ dp V ...]             ->   one matmul with an addend
    norm_backward.grad_x.sum(0)          ->   the kernel sums the columns too
    norm_backward(grad.to(float32))      ->   the kernel reads the narrow gradient
    norm_backward(grad[None].sum(0))     ->   the kernel reads the gradient where it is
    grad.to(float32).to(half)            ->   grad, as for the float32 tables of a split linear
    a mask of a table's gathered rows    ->   the plan that summed the table's gradient
    act(pre), in a recomputed region     ->   backward does not write it a second time

These graphs are functional and in ATen's spelling, so an edit needs no analysis of effects. Only
work next to our operators is touched. Each function returns whether it made its edit.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from meshfuse.graph.arguments import argument, arguments_of, set_argument
from meshfuse.graph.traced import CAST, emit, evaluate
from meshfuse.graph.values import fixed_size, same_shape, tensor
from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.cublas import cublas_matmul
from meshfuse.ops.layer import kernel_wins
from meshfuse.ops.matmul import matmul_backward, matmul_forward
from meshfuse.ops.messages import walk_segments
from meshfuse.ops.norm import norm_backward, norm_forward
from meshfuse.ops.projection import without_ungathered
from meshfuse.ops.segments import sum_segments
from meshfuse.passes.after_autograd import stage_outputs
from meshfuse.passes.after_autograd.edits import (
    OUTPUTS,
    VIEWS,
    calls,
    emit_output,
    is_column_sum,
    is_exclusive,
    is_plain_sum,
    is_returned,
    is_widening,
    like_terms,
    output_name,
    output_of,
    replace,
    without_views,
)
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten

_ABSORBED = "meshfuse_absorbed"  # on a matmul made here: its inputs, weights and addends


def _absorb_cast(cast: Node) -> bool:
    source, dtype = cast.all_input_nodes[0], argument(cast, "dtype")
    call, output = output_of(source) or (cast, "")
    if call.target is not norm_forward or dtype not in (torch.float16, torch.bfloat16):
        return False
    if tensor(source).dtype != torch.float32:
        return False
    copy = argument(call, "copy")
    may_share = copy == dtype and not is_returned(cast)  # two results are two tensors
    if output == "out" and (copy is None or may_share):
        output = "copy"
    elif output != "sums" or not is_exclusive(source):
        return False
    set_argument(call, output, dtype)
    replace(cast, emit_output(cast, evaluate(call), output), source)
    return True


def _round_sums(cast: Node) -> bool:
    source, dtype = cast.all_input_nodes[0], argument(cast, "dtype")
    if (call := without_views(source)).target is not sum_segments or not is_exclusive(source):
        return False
    if tensor(source).dtype != torch.float32 or dtype not in (torch.float16, torch.bfloat16):
        return False
    set_argument(call, "dtype", dtype)
    replace(cast, evaluate(call), source)
    return True


def _drop_round_trip(cast: Node) -> bool:
    wide = cast.all_input_nodes[0]
    if not is_widening(widening := without_views(wide)) or is_returned(cast):
        return False
    source = widening.all_input_nodes[0]
    if tensor(source).dtype != argument(cast, "dtype"):
        return False
    if without_views(source).target is not sum_segments:
        return False
    replace(cast, source, wide)
    return True


def _absorb_column_sum(total: Node) -> bool:
    source, given = total.all_input_nodes[0], arguments_of(total)
    call, output = output_of(source) or (total, "")
    if call.target is not norm_backward or output not in ("of_x", "copy"):
        return False
    matrix = tensor(without_views(source))
    if not is_column_sum(total):
        return False
    if not same_shape(tensor(source).shape, matrix.shape):
        return False
    if argument(call, "x_sum") is not None:  # two results are two tensors
        return False
    dtype, has_members = tensor(total).dtype, argument(call, "members") != 1
    set_argument(call, "x_sum", torch.float32 if has_members else dtype)
    sums = emit_output(total, evaluate(call), "x_sum")
    if has_members:  # each has a row of sums
        rows = emit(total, aten.view.default, sums, [-1, int(matrix.shape[1])])
        sums = emit(total, aten.sum.dim_IntList, rows, [0])
        sums = emit(total, CAST, sums, dtype)
    if given.get("keepdim"):
        sums = emit(total, aten.unsqueeze.default, sums, 0)
    replace(total, sums, total)
    return True


def _as_matmul(term: Node) -> tuple[list[Any], list[Any], list[Any]] | None:
    """The inputs, weights and addends of a term that is nothing but a matmul of ours."""
    while len(term.users) == 1 and (term.target in VIEWS or is_widening(term)):
        term = term.all_input_nodes[0]
    if len(term.users) != 1:
        return None
    if term.target is cublas_matmul:
        given = arguments_of(term)
        return ([given["left"]], [given["right"]], []) if given["bias"] is None else None
    call, _ = output_of(term) or (term, "")
    return call.meta.get(_ABSORBED) if len(call.users) == 1 else None


def _absorb_add(add: Node) -> bool:
    terms, result = like_terms(add), tensor(add)
    matmuls = {term: matmul for term in terms if (matmul := _as_matmul(term))}
    if not matmuls or why_no_kernels(result.device, result.dtype):
        return False
    inputs, weights, addends = ([n for p in matmuls.values() for n in p[k]] for k in range(3))
    width = fixed_size(result.shape[-1]) or 0  # the kernel has its widths compiled in
    depths = [fixed_size(tensor(x).shape[1]) or 0 for x in inputs]
    dtypes = {tensor(x).dtype for x in inputs}
    if len(dtypes) > 1 or why_no_kernels(result.device, *dtypes):
        return False
    if not kernel_wins(depths, width, *dtypes):
        return False
    if any(fixed_size(tensor(weight).shape[1]) != width for weight in weights):
        return False
    addends += [emit(add, aten.reshape.default, t, [-1, width]) for t in terms if t not in matmuls]
    transposed = [emit(add, aten.permute.default, weight, [1, 0]) for weight in weights]
    call = emit(
        add, matmul_forward, inputs, transposed, None, addends, [], None, result.dtype, False
    )
    call.meta[_ABSORBED] = (inputs, weights, addends)
    view = next(iter(matmuls))
    while is_widening(view):
        view = view.all_input_nodes[0]
    replace(add, emit_output(add, call, "out"), view)
    return True


def _is_sum_of_one(node: Node) -> bool:
    """Whether `node` sums over a batch of one, as the backward of such a broadcast does."""
    if not is_plain_sum(node):
        return False
    return same_shape([tensor(node).numel()], [tensor(node.all_input_nodes[0]).numel()])


def _absorb_copies(call: Node) -> bool:
    """`norm_backward` reads its incoming gradients in place, and in any dtype."""
    is_changed = False
    for name in ("grad_out", "grad_sums", "grad_pre"):
        grad = argument(call, name)
        if not isinstance(grad, Node) or not is_exclusive(grad):
            continue
        copy = without_views(grad)
        if is_widening(copy) or (_is_sum_of_one(copy) and grad is not copy):
            source = copy.all_input_nodes[0]
            if not why_no_kernels(tensor(source).device, tensor(source).dtype):
                replace(grad, source, grad)
                is_changed = True
    return is_changed


def _use_plan(call: Node) -> bool:
    """A plan tells which rows are gathered, so nothing has to mark them."""
    grad = argument(call, "grad")
    sums = without_views(grad)
    total = sums if sums.target is sum_segments else stage_outputs.walk_that_sums(sums)
    if total is None or not same_shape(tensor(grad).shape[-1:], tensor(sums).shape[-1:]):
        return False
    set_argument(call, "gathered", argument(total, "items"))
    set_argument(call, "segments", argument(total, "segments"))
    evaluate(call)
    return True


def _reuse_activation(call: Node) -> bool:
    forward, output = output_of(argument(call, "saved")) or (call, "")
    if forward.target is not matmul_forward or output != "pre":
        return False
    recomputed = [item for item in call.users if output_name(item) == "hidden"]
    for hidden in recomputed:
        replace(hidden, emit_output(hidden, forward, "out"), hidden)
    return bool(recomputed)


# The calls that each edit is tried on, and what the log says when it is made.
_EDITS: list[tuple[Any, Callable[[Node], bool], str]] = [
    (CAST, _drop_round_trip, "dropped a cast to float32 and back"),
    (CAST, _absorb_cast, "the norm writes a half-precision copy"),
    (CAST, _round_sums, "a segment sum writes half precision"),
    (aten.sum.dim_IntList, _absorb_column_sum, "the norm's backward sums a bias's gradient"),
    (CAST, stage_outputs.absorb_cast, "a row program writes half precision"),
    (CAST, stage_outputs.absorb_widening, "row programs read half precision"),
    (aten.sum.dim_IntList, stage_outputs.absorb_column_sum, "a row program sums a bias's gradient"),
    (walk_segments, stage_outputs.sum_segments_again, "a table's gradient gives a bias's"),
    (aten.add.Tensor, _absorb_add, "a matmul adds up gradients"),
    (aten.add.Tensor, stage_outputs.absorb_addend, "a row program adds up gradients"),
    (norm_backward, _absorb_copies, "the norm's backward reads its gradient in place"),
    (without_ungathered, _use_plan, "a plan tells which rows of a table are gathered"),
    (matmul_backward, _reuse_activation, "reused a recomputed activation"),
]


def absorb_epilogues(context: TracedContext) -> None:
    graph = context.module.graph
    if not calls(graph, cublas_matmul, sum_segments, *OUTPUTS, *stage_outputs.STAGES):
        return
    for target, edit, what in _EDITS:
        for node in calls(graph, target):
            if edit(node):
                context.note(node, what)
