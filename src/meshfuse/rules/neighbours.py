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
from torch.fx import Graph, GraphModule, Node

from meshfuse import torch_internals
from meshfuse.graph.traced import CAST, emit, evaluate
from meshfuse.graph.values import example, fixed_size, is_row_major, same_shape, tensor
from meshfuse.kernels.limits import why_no_kernels
from meshfuse.ops.cublas import library_product
from meshfuse.ops.norm import norm_backward, norm_forward
from meshfuse.ops.product import activation_backward, kernel_wins, product_backward, product_forward
from meshfuse.ops.segments import sum_segments

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten.reshape.default)
_COLUMN_SUMS, _INCOMING_GRADIENTS = 5, (7, 8, 10)  # an output, and arguments, of `norm_backward`
_ABSORBED = "meshfuse_absorbed"  # on a product made here: its inputs, weights and addends
# For each operator, the outputs that an argument switches off: output -> (argument, off).
_OPTIONAL_OUTPUTS: dict[Any, dict[int, tuple[int, Any]]] = {
    norm_forward: {output: (output + 1, None) for output in range(5)},
    norm_backward: {output: (output + 1, None) for output in range(6)},
    product_forward: {1: (7, False)},
    product_backward: {1: (4, False), 2: (5, False)},
    activation_backward: {1: (3, False)},
}


def _without_views(node: Node) -> Node:
    while node.target in _VIEWS:
        node = node.all_input_nodes[0]
    return node


def _output_of(node: Node) -> tuple[Node, int] | None:
    """The call, and the position among its results, that `node` is a view of."""
    node = _without_views(node)
    if node.target is operator.getitem and isinstance(position := node.args[1], int):
        return node.all_input_nodes[0], position
    return None


def _replace(old: Node, new: Node, shaped_like: Node) -> None:
    if shaped_like.target in _VIEWS:
        new = emit(old, aten.reshape.default, new, shaped_like.args[1])
    old.replace_all_uses_with(new)
    pending = [old]
    while pending:  # only the few pure kinds of node that these edits leave behind
        node = pending.pop()
        kinds = (
            *_VIEWS,
            CAST,
            aten.sum.dim_IntList,
            operator.getitem,
            library_product,
            aten.permute.default,
            product_forward,
            product_backward,
        )
        if not node.users and (node is old or node.target in kinds):
            pending += node.all_input_nodes
            if not torch_internals.is_erased(node):
                node.graph.erase_node(node)


def _is_exclusive(node: Node) -> bool:
    """Whether one reader alone sees `node` and what it is a view of."""
    return len(node.users) == 1 and (
        node.target not in _VIEWS or _is_exclusive(node.all_input_nodes[0])
    )


def _is_returned(node: Node) -> bool:
    return any(
        user.op == "output" or (getattr(user.target, "is_view", False) and _is_returned(user))
        for user in node.users
    )


def _absorb_cast(cast: Node) -> None:
    source, dtype = cast.all_input_nodes[0], cast.args[1]
    call, position = _output_of(source) or (cast, 0)
    if call.target is not norm_forward or dtype not in (torch.float16, torch.bfloat16):
        return
    if tensor(source).dtype != torch.float32:
        return
    may_share = call.args[2] == dtype and not _is_returned(cast)  # two results are two tensors
    if position == 0 and (call.args[2] is None or may_share):
        position = 1
    elif position != 2 or not _is_exclusive(source):
        return
    call.update_arg(1 + position, dtype)
    _replace(cast, emit(cast, operator.getitem, evaluate(call), position), source)


def _drop_round_trip(cast: Node) -> None:
    wide = cast.all_input_nodes[0]
    if _is_widening(widening := _without_views(wide)) and not _is_returned(cast):
        source = widening.all_input_nodes[0]
        if tensor(source).dtype == cast.args[1] and _without_views(source).target is sum_segments:
            _replace(cast, source, wide)


def _is_plain_sum(node: Node) -> bool:
    """CUDA's autocast gives a sum the dtype float32."""
    return node.target is aten.sum.dim_IntList and node.kwargs in ({}, {"dtype": torch.float32})


def _absorb_column_sum(total: Node) -> None:
    source = total.all_input_nodes[0]
    call, position = _output_of(source) or (total, 0)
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
    _replace(total, sums, total)


def _as_product(term: Node) -> tuple[list[Any], list[Any], list[Any]] | None:
    """The inputs, weights and addends of a term that is nothing but a product of ours."""
    while len(term.users) == 1 and (term.target in _VIEWS or _is_widening(term)):
        term = term.all_input_nodes[0]
    if len(term.users) != 1:
        return None
    if term.target is library_product:
        x, weight, bias = term.args
        return ([x], [weight], []) if bias is None else None
    call, _ = _output_of(term) or (term, 0)
    return call.meta.get(_ABSORBED) if len(call.users) == 1 else None


def _is_widening(node: Node) -> bool:
    return node.target is CAST and node.args[1] == torch.float32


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
    products = {term: product for term in terms if (product := _as_product(term))}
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
        add, product_forward, inputs, transposed, None, addends, [], None, result.dtype, False
    )
    call.meta[_ABSORBED] = (inputs, weights, addends)
    view = next(iter(products))
    while _is_widening(view):
        view = view.all_input_nodes[0]
    _replace(add, emit(add, operator.getitem, call, 0), view)


def _is_sum_of_one(node: Node) -> bool:
    """What autograd leaves of broadcasting to a batch of one."""
    if not _is_plain_sum(node):
        return False
    return same_shape([tensor(node).numel()], [tensor(node.all_input_nodes[0]).numel()])


def _absorb_copies(call: Node) -> None:
    """`norm_backward` reads its incoming gradients in place, and in any dtype."""
    for position in _INCOMING_GRADIENTS:
        grad = call.args[position]
        if not isinstance(grad, Node) or not _is_exclusive(grad):
            continue
        copy = _without_views(grad)
        if _is_widening(copy) or (_is_sum_of_one(copy) and grad is not copy):
            source = copy.all_input_nodes[0]
            if not why_no_kernels(tensor(source).device, tensor(source).dtype):
                _replace(grad, source, grad)


def _reuse_activation(call: Node) -> None:
    saved: Any = call.args[2]
    forward, position = _output_of(saved) or (call, 0)
    if forward.target is product_forward and position == 1:
        for hidden in [user for user in call.users if user.args[1] == 1]:
            _replace(hidden, emit(hidden, operator.getitem, forward, 0), hidden)


def _rename_product(call: Node) -> None:
    left, right, bias = call.args
    target, arguments = (aten.mm, ()) if bias is None else (aten.addmm, (bias,))
    _replace(call, emit(call, target.default, *arguments, left, right), call)


def _drop_unread_outputs(call: Node) -> None:
    read = {user.args[1] for user in call.users if user.users}
    for user in [user for user in call.users if not user.users]:
        call.graph.erase_node(user)
    for position, (argument, off) in _OPTIONAL_OUTPUTS[call.target].items():
        if position not in read:
            call.update_arg(argument, off)
    evaluate(call)


def _calls(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def absorb_neighbours(module: GraphModule) -> None:
    graph = module.graph
    if not _calls(graph, library_product, *_OPTIONAL_OUTPUTS):
        return
    for cast in _calls(graph, CAST):
        _drop_round_trip(cast)
    for cast in _calls(graph, CAST):
        _absorb_cast(cast)
    for total in _calls(graph, aten.sum.dim_IntList):
        _absorb_column_sum(total)
    for add in _calls(graph, aten.add.Tensor):
        _absorb_add(add)
    for call in _calls(graph, norm_backward):
        _absorb_copies(call)
    for call in _calls(graph, product_backward):
        _reuse_activation(call)
    for call in _calls(graph, library_product):
        _rename_product(call)
    for call in _calls(graph, *_OPTIONAL_OUTPUTS):
        _drop_unread_outputs(call)
    module.recompile()
