"""What a call is to a row program: a gather, a view, a thin linear, or other work on rows."""

import math
import operator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.calls import Call, as_call
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import Gather, SegmentReduction, as_gather, is_float, uncast
from meshfuse.graph.rowwise import EXPANSIONS, RESHAPES, is_pointwise, operand_axes, operands_of
from meshfuse.graph.values import (
    example,
    fixed_size,
    is_one,
    is_row_major,
    is_tensor,
    same_shape,
    tensor,
)
from meshfuse.kernels.runtime.limits import MAX_MESSAGE_WIDTH
from meshfuse.ops.sum_terms import sum_terms
from meshfuse.passes.fuse.messages.thin_linears import ThinLinear, as_thin_linear, split_terms
from meshfuse.rows.program import UnsupportedError
from meshfuse.rows.recorder import Recorder

_COPIES = ("contiguous", "clone", "detach")
# Arguments whose default follows from the dtype, which is float32 in a recording.
_DTYPE_DEFAULTS = {"nan_to_num": [(2, "posinf"), (3, "neginf")], "rms_norm": [(3, "eps")]}
_SPECIALISED_AXES = 2  # heads and their size are compiled in; further axes have to be fixed already


class Kind(Enum):
    GATHER = auto()
    REDUCTION = auto()
    VIEW = auto()  # of the first operand: the same numbers in another shape or dtype, or repeated
    DROPOUT = auto()
    LINEAR = auto()  # thin linears, and for a split linear also the gathered terms and the bias
    DENSE = auto()  # a layer that tensor cores multiply; only the rule `dense_layers` has these
    CALL = auto()  # anything else that the recorder can follow


@dataclass
class Step:
    """A call whose result has one row for each edge, or each segment, along `axis`."""

    kind: Kind
    axis: int
    rows: dict[Node, int] = field(
        default_factory=dict
    )  # the operands with such rows, and their axes
    parameters: dict[Node, int] = field(default_factory=dict)  # the others, and their feature axes
    gather: Gather | None = None
    reduction: SegmentReduction | None = None
    linears: list[ThinLinear] = field(default_factory=list)

    @property
    def between(self) -> list[Node]:
        """Further calls that it stands for."""
        return [node for linear in self.linears for node in linear.between]

    @property
    def weights(self) -> list[Node]:
        """Further tensors that it reads."""
        return [node for linear in self.linears for node in linear.inputs]

    @property
    def from_memory(self) -> set[Node]:
        """What it reads that no other step can compute for it, since it needs more than a row."""
        found = {*self.parameters, *self.weights}
        if self.gather and not self.rows:
            found |= {self.gather.table, self.gather.index}
        if self.reduction:
            found |= {node for node in (self.reduction.index, self.reduction.base) if node}
        return found


def features(node: Node, axis: int) -> tuple[int, ...]:
    """The shape of a row, in the call that is compiled."""
    return internals.size_hints(tensor(node).shape[axis + 1 :])


def one_row(node: Node, axis: int) -> tuple[int, ...]:
    """The shape of `node` for one edge of one member of the batch."""
    return (1,) * (axis + 1) + features(node, axis)


def fits_a_kernel(node: Node, axis: int) -> bool:
    """Whether its rows can be a kernel's tiles. If so, this guards on their shape."""
    shape = tensor(node).shape[axis + 1 :]
    if not (is_float(node) or tensor(node).dtype == torch.bool) or tensor(node).itemsize > 4:
        return False
    if tensor(node).dtype.is_floating_point and tensor(node).itemsize == 1:
        return False
    if not 0 < math.prod(features(node, axis)) <= MAX_MESSAGE_WIDTH:
        return False
    if any(fixed_size(size) is None for size in shape[:-_SPECIALISED_AXES]):
        return False
    return all(int(size) for size in shape)


def number(node: Node) -> Any:
    """The value of a node that holds a number, which is then compiled in; None for a free size."""
    value: Any = example(node)
    if isinstance(value, torch.SymInt):
        return fixed_size(value)
    if isinstance(value, torch.SymFloat):
        return float(value) if internals.is_float_variable(value) else None
    return value if isinstance(value, int | float) else None


def run_call(node: Node, values: dict[Node, Tensor]) -> Any:
    """Make the call on other tensors."""
    given: Any = node.args, node.kwargs
    args, kwargs = map_arg(given, lambda n: values[n] if n in values else number(n))
    if (call := as_call(node)) and call.in_place:
        args = (args[0].clone(), *args[1:])
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def parameter_row(node: Node, count: int) -> tuple[int, ...]:
    """Of a tensor without rows whose last `count` axes are features."""
    rank = tensor(node).ndim
    return one_row(node, rank - count - 1) if rank > count else features(node, -1)


def _can_be_recorded(node: Node, step: Step) -> bool:
    """Tries the call alone, forward and backward."""
    shapes = {operand: one_row(operand, axis) for operand, axis in step.rows.items()}
    shapes |= {operand: parameter_row(operand, count) for operand, count in step.parameters.items()}
    try:
        with internals.plain_eager_mode(), Recorder() as recorder:
            values = {
                operand: recorder.load(slot, "edge", shape, not is_float(operand))
                for slot, (operand, shape) in enumerate(shapes.items())
            }
            inputs = [value.requires_grad_() for at, value in values.items() if is_float(at)]
            result = run_call(node, values)
            # `a // b` has no derivative, so a program that works takes no gradient through it.
            has_derivative = result.grad_fn and "NotImplemented" not in result.grad_fn.name()
            if has_derivative and tensor(node).requires_grad:
                grad = recorder.load(len(shapes), "edge", result.shape)
                torch.autograd.grad(result, inputs, grad, allow_unused=True)
    except UnsupportedError:
        return False
    return bool(result.shape == one_row(node, step.axis))


def _operand_axes(call: Call, axis: int, effects: Effects) -> dict[Node, int | None] | None:
    """Where each tensor operand has the rows. None unless the batch's members stay apart too."""
    operands = operands_of(call)
    if call.name == "prelu":  # its slopes go along the second axis, unless there is only one
        x, slopes = call.first, call.argument(1, "weight")
        return {x: axis, slopes: None} if axis == 0 or is_one(tensor(slopes).numel()) else None
    if (axes := operand_axes(call, operands, axis, effects)) is None:
        return None
    # Each batch axis of an operand has to reach the result: `x[1]` and `x.sum(0)` drop one.
    unmatched = {
        (operand, before)
        for operand, own in zip(operands, axes, strict=True)
        for before in range(own or 0)
        if not is_one(tensor(operand).shape[before])
    }
    for before in range(axis):
        if is_one(tensor(call.node).shape[before]):
            continue
        if (theirs := operand_axes(call, operands, before, effects)) is None:
            return None
        unmatched -= set(zip(operands, theirs, strict=True))
        for own, other in zip(axes, theirs, strict=True):
            # An operand without rows may have the batch's axes only where it broadcasts.
            is_aligned = is_pointwise(call.name) if own is None else other == own - axis + before
            if other is not None and not is_aligned:
                return None
    found = {
        o: own for o, own in zip(operands, axes, strict=True) if isinstance(example(o), Tensor)
    }
    is_consistent = all(found.get(o, own) == own for o, own in zip(operands, axes, strict=True))
    return found if is_consistent and not unmatched else None


def _as_view(call: Call, axis: int, effects: Effects) -> Step | None:
    """The views and copies that `operand_axes` does not know."""
    node, source = call.node, call.first
    if uncast(node, effects) or call.name in _COPIES:
        return Step(Kind.VIEW, axis, {source: axis})
    if call.name == "stack" and len(source) == 1:  # as a layer with a single tower makes
        [source] = source
    if call.name not in ("expand_as", "view_as", "repeat", "stack") or not is_tensor(source):
        return None
    given, result = tensor(source), tensor(node)
    if not same_shape(given.shape[: axis + 1], result.shape[: axis + 1]):
        return None
    is_expanded = call.name == "expand_as" and given.ndim == result.ndim
    is_same = math.prod(features(source, axis)) == math.prod(features(node, axis))
    return Step(Kind.VIEW, axis, {source: axis}) if is_expanded or is_same else None


def _as_call(call: Call, axis: int, effects: Effects) -> Step | None:
    node = call.node
    if (axes := _operand_axes(call, axis, effects)) is None:
        return None
    rows = {operand: own for operand, own in axes.items() if own is not None}
    if call.name in RESHAPES or call.name in EXPANSIONS:
        return Step(Kind.VIEW, axis, rows) if rows else None
    defaults = (call.argument(*where) is None for where in _DTYPE_DEFAULTS.get(call.name, ()))
    if tensor(node).dtype != torch.float32 and any(defaults):
        return None
    parameters = {operand: tensor(operand).ndim for operand in axes if operand not in rows}
    if is_pointwise(call.name):  # it broadcasts, so an operand's earlier axes are the batch's
        parameters = dict.fromkeys(parameters, tensor(node).ndim - axis - 1)
    if not rows or not all(fits_a_kernel(operand, own) for operand, own in rows.items()):
        return None  # this comes first, since it fixes the sizes that a number may come from
    if any(number(each) is None for each in node.all_input_nodes if each not in axes):
        return None
    if any(not is_tensor(each) or tensor(each).device != tensor(node).device for each in axes):
        return None
    if not all(fits_a_kernel(p, max(tensor(p).ndim - n, 0) - 1) for p, n in parameters.items()):
        return None
    return Step(Kind.CALL, axis, rows, parameters)


def as_step(node: Node, axis: int, effects: Effects) -> Step | None:
    """None for a call that a row program cannot make, and whose result it therefore loads."""
    call = as_call(node)
    if call and call.name == "dropout" and not call.in_place:
        chance = call.argument(1, "p", default=0.5)
        is_known = not isinstance(chance, Node) or number(chance) is not None
        return Step(Kind.DROPOUT, axis, {call.first: axis}) if is_known else None
    if not effects.is_removable(node):
        return None
    if (gather := as_gather(node, effects)) and gather.dim == axis:
        return Step(Kind.GATHER, axis, gather=gather)
    if linear := as_thin_linear(node, axis, effects):
        return Step(Kind.LINEAR, axis, linears=[linear])
    if node.target is sum_terms:
        if (terms := split_terms(node, axis, effects)) is None:
            return None
        gathered, linears, biases = terms
        return Step(
            Kind.LINEAR,
            axis,
            dict.fromkeys(gathered, axis),
            dict.fromkeys(biases, 1),
            linears=linears,
        )
    if call is None or (node.target is operator.getitem and not is_tensor(call.first)):
        return None
    step = _as_view(call, axis, effects) or _as_call(call, axis, effects)
    if step is None or not all(is_tensor(o) and fits_a_kernel(o, a) for o, a in step.rows.items()):
        return None
    return step if step.kind is Kind.VIEW or _can_be_recorded(node, step) else None


def reads_only_shape(reader: Node, node: Node) -> bool:
    """Whether `reader` takes nothing from `node` but its sizes, its dtype and its device."""
    if (call := as_call(reader)) is None:
        return False
    if call.name in ("expand_as", "view_as", "reshape_as", "type_as"):
        return call.first is not node
    if [*reader.args[1:], *reader.kwargs.values()].count(node):
        return False
    if call.name.endswith("_like"):  # which also takes the strides
        return is_row_major(tensor(node))
    is_attribute = call.name == "getattr" and reader.args[1] == "shape"
    return (
        is_attribute or call.name.startswith("new_") or call.name in ("size", "sym_size", "numel")
    )
