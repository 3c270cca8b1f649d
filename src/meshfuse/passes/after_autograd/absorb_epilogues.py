"""After autograd: kernel operators take in neighbours that exist only in the traced graphs.

    norm.out.to(half)                    ->   the norm writes that copy too
    grad + dy W [+ dp V ...]             ->   one product with an addend
    norm_backward.grad_x.sum(0)          ->   the kernel sums the columns too
    norm_backward(grad.to(float32))      ->   the kernel reads the narrow gradient
    norm_backward(grad[None].sum(0))     ->   the kernel reads the gradient where it is
    grad.to(float32).to(half)            ->   grad, as for the float32 tables of a split linear
    act(pre), in a recomputed region     ->   backward does not write it a second time
    an output that nothing reads         ->   is not written

These graphs are functional and in ATen's spelling, so an edit needs no analysis of effects. Only
work next to our operators is touched.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from meshfuse.graph.traced import CAST, emit, evaluate
from meshfuse.graph.values import example, fixed_size, is_row_major, same_shape, tensor
from meshfuse.kernels.runtime.limits import why_no_kernels
from meshfuse.ops.cublas import cublas_matmul
from meshfuse.ops.layer import kernel_wins
from meshfuse.ops.matmul import matmul_backward, matmul_forward
from meshfuse.ops.norm import norm_backward, norm_forward
from meshfuse.ops.segments import sum_segments
from meshfuse.passes.after_autograd.edits import (
    VIEWS,
    calls,
    is_exclusive,
    is_returned,
    is_widening,
    output_of,
    replace,
    without_views,
)
from meshfuse.passes.after_autograd.unread_outputs import OPTIONAL_OUTPUTS, drop_unread_outputs

aten = torch.ops.aten

_COLUMN_SUMS, _INCOMING_GRADIENTS = 5, (7, 8, 10)  # an output, and arguments, of `norm_backward`
_ABSORBED = "meshfuse_absorbed"  # on a product made here: its inputs, weights and addends


def _absorb_cast(cast: Node) -> None:
    source, dtype = cast.all_input_nodes[0], cast.args[1]
    call, position = output_of(source) or (cast, 0)
    if call.target is not norm_forward or dtype not in (torch.float16, torch.bfloat16):
        return
    if tensor(source).dtype != torch.float32:
        return
    may_share = call.args[2] == dtype and not is_returned(cast)  # two results are two tensors
    if position == 0 and (call.args[2] is None or may_share):
        position = 1
    elif position != 2 or not is_exclusive(source):
        return
    call.update_arg(1 + position, dtype)
    replace(cast, emit(cast, operator.getitem, evaluate(call), position), source)


def _drop_round_trip(cast: Node) -> None:
    wide = cast.all_input_nodes[0]
    if is_widening(widening := without_views(wide)) and not is_returned(cast):
        source = widening.all_input_nodes[0]
        if tensor(source).dtype == cast.args[1] and without_views(source).target is sum_segments:
            replace(cast, source, wide)


def _is_plain_sum(node: Node) -> bool:
    """CUDA's autocast gives a sum the dtype float32."""
    return node.target is aten.sum.dim_IntList and node.kwargs in ({}, {"dtype": torch.float32})


def _absorb_column_sum(total: Node) -> None:
    source = total.all_input_nodes[0]
    call, position = output_of(source) or (total, 0)
    if call.target is not norm_backward or position > 1 or not _is_plain_sum(total):
        return
    if total.args[1] != [0] or not same_shape(tensor(source).shape, example(call)[position].shape):
        return
    if call.args[1 + _COLUMN_SUMS] is not None:  # two results are two tensors
        return
    call.update_arg(1 + _COLUMN_SUMS, tensor(total).dtype)
    sums = emit(total, operator.getitem, evaluate(call), _COLUMN_SUMS)
    if len(total.args) > 2 and total.args[2]:  # keepdim
        sums = emit(total, aten.unsqueeze.default, sums, 0)
    replace(total, sums, total)


def _as_matmul(term: Node) -> tuple[list[Any], list[Any], list[Any]] | None:
    """The inputs, weights and addends of a term that is nothing but a product of ours."""
    while len(term.users) == 1 and (term.target in VIEWS or is_widening(term)):
        term = term.all_input_nodes[0]
    if len(term.users) != 1:
        return None
    if term.target is cublas_matmul:
        x, weight, bias = term.args
        return ([x], [weight], []) if bias is None else None
    call, _ = output_of(term) or (term, 0)
    return call.meta.get(_ABSORBED) if len(call.users) == 1 else None


def _absorb_add(add: Node) -> None:
    terms = [term for term in add.args if isinstance(term, Node)]
    result = tensor(add)
    if len(set(terms)) != 2 or add.kwargs or not result.ndim or not is_row_major(result):
        return
    if not all(
        isinstance(example(term), torch.Tensor)
        and tensor(term).dtype == result.dtype
        and same_shape(tensor(term).shape, result.shape)
        for term in terms
    ):
        return
    products = {term: product for term in terms if (product := _as_matmul(term))}
    if not products or why_no_kernels(result.device, result.dtype):
        return
    inputs, weights, addends = ([n for p in products.values() for n in p[k]] for k in range(3))
    width = fixed_size(result.shape[-1]) or 0  # the kernel has its widths compiled in
    depths = [fixed_size(tensor(x).shape[1]) or 0 for x in inputs]
    dtypes = {tensor(x).dtype for x in inputs}
    if len(dtypes) > 1 or not kernel_wins(depths, width, *dtypes):
        return
    if any(fixed_size(tensor(weight).shape[1]) != width for weight in weights):
        return
    addends += [emit(add, aten.reshape.default, t, [-1, width]) for t in terms if t not in products]
    transposed = [emit(add, aten.permute.default, weight, [1, 0]) for weight in weights]
    call = emit(
        add, matmul_forward, inputs, transposed, None, addends, [], None, result.dtype, False
    )
    call.meta[_ABSORBED] = (inputs, weights, addends)
    view = next(iter(products))
    while is_widening(view):
        view = view.all_input_nodes[0]
    replace(add, emit(add, operator.getitem, call, 0), view)


def _is_sum_of_one(node: Node) -> bool:
    """What autograd leaves of broadcasting to a batch of one."""
    if not _is_plain_sum(node):
        return False
    return same_shape([tensor(node).numel()], [tensor(node.all_input_nodes[0]).numel()])


def _absorb_copies(call: Node) -> None:
    """`norm_backward` reads its incoming gradients in place, and in any dtype."""
    for position in _INCOMING_GRADIENTS:
        grad = call.args[position]
        if not isinstance(grad, Node) or not is_exclusive(grad):
            continue
        copy = without_views(grad)
        if is_widening(copy) or (_is_sum_of_one(copy) and grad is not copy):
            source = copy.all_input_nodes[0]
            if not why_no_kernels(tensor(source).device, tensor(source).dtype):
                replace(grad, source, grad)


def _reuse_activation(call: Node) -> None:
    saved: Any = call.args[2]
    forward, position = output_of(saved) or (call, 0)
    if forward.target is matmul_forward and position == 1:
        for hidden in [user for user in call.users if user.args[1] == 1]:
            replace(hidden, emit(hidden, operator.getitem, forward, 0), hidden)


def _rename_product(call: Node) -> None:
    left, right, bias = call.args
    target, arguments = (aten.mm, ()) if bias is None else (aten.addmm, (bias,))
    replace(call, emit(call, target.default, *arguments, left, right), call)


def absorb_epilogues(module: GraphModule) -> None:
    graph = module.graph
    if not calls(graph, cublas_matmul, *OPTIONAL_OUTPUTS):
        return
    for cast in calls(graph, CAST):
        _drop_round_trip(cast)
    for cast in calls(graph, CAST):
        _absorb_cast(cast)
    for total in calls(graph, aten.sum.dim_IntList):
        _absorb_column_sum(total)
    for add in calls(graph, aten.add.Tensor):
        _absorb_add(add)
    for call in calls(graph, norm_backward):
        _absorb_copies(call)
    for call in calls(graph, matmul_backward):
        _reuse_activation(call)
    for call in calls(graph, cublas_matmul):
        _rename_product(call)
    for call in calls(graph, *OPTIONAL_OUTPUTS):
        drop_unread_outputs(call)
    module.recompile()
