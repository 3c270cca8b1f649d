"""Running a region on one row, forward and backward, to get its row program and its schedule."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.calls import call_named
from meshfuse.graph.recognise.spellings import SegmentReduction
from meshfuse.graph.values import Size, is_one, tensor
from meshfuse.ops.messages import Recipe
from meshfuse.passes.fuse.messages.emit import Emitter, dropout_chance
from meshfuse.passes.fuse.messages.folds import Way, ways_of
from meshfuse.passes.fuse.messages.loads import Emit, Index, Loads, Operand
from meshfuse.passes.fuse.messages.region import Region
from meshfuse.passes.fuse.messages.steps import (
    Kind,
    Step,
    features,
    one_row,
    run_call,
)
from meshfuse.passes.fuse.messages.thin_linears import ThinLinear
from meshfuse.rows.program import Output, Program, Source, dtype_name
from meshfuse.rows.recorder import Recorder
from meshfuse.rows.schedule import schedule
from meshfuse.rows.segments import RECEIVERS, Reduction, reduce_segments


class Recording(NamedTuple):
    recipe: Recipe
    operands: list[Emit]
    weights: list[Emit]  # of the folded linears' heads
    indices: list[Index]
    read_in_backward: set[int]  # positions among the operands


class _Forward:
    """Runs the steps in order. A value of None is the zero that stands for a folded linear."""

    def __init__(self, region: Region, recorder: Recorder) -> None:
        self._region, self._recorder = region, recorder
        self.loads = Loads(recorder, any(tensor(node).requires_grad for node in region.results))
        self.values: dict[Node, Any] = {}
        self.weights: list[Emit] = []
        self.projections: list[tuple[int, int]] = []  # an operand's slot, and its weight
        self.expansions: list[tuple[int, int, Tensor]] = []  # a result, its weight, the thin sum
        self._ways = {node: ways for node in region.steps if (ways := ways_of(node, region))}
        for root in region.roots:
            self.loads.segments_of(root)
        for node, step in region.steps.items():
            self.values[node] = self._step(node, step)

    def _value(self, operand: Node, reader: Node) -> Tensor | None:
        step = self._region.steps[reader]
        if operand in self.values and operand not in step.parameters:
            return self.values[operand]
        is_per_segment = reader in self._region.on_segments and not step.reduction
        return self.loads.operand(operand, step, RECEIVERS if is_per_segment else "edge")

    def _tensor(self, operand: Node, reader: Node) -> Tensor:
        if (value := self._value(operand, reader)) is not None:
            return value
        return torch.zeros(one_row(operand, self._region.steps[reader].rows[operand]))

    def _thin_terms(self, thin: ThinLinear) -> list[Tensor]:
        """Each feature times its column of the weight, and the bias."""
        loads, depth = self.loads, thin.depth
        terms = [
            loads.feature(thin, k)[..., None] * loads.weight_column(thin, k) for k in range(depth)
        ]
        return [*terms, loads.weight_column(thin, depth)] if thin.has_bias else terms

    def _ways_to(self, end: Node) -> list[Way]:
        return [way for ways in self._ways.values() for way in ways if way.end is end]

    def _few_features(self, way: Way) -> Tensor:
        """The edge's features, with an axis of one for the heads. Also notes the heads' weight."""
        self.weights.append(
            functools.partial(Emitter.head_weights, thin=way.thin, size=way.shape[-1])
        )
        few = self.loads.padded_features(way.thin)
        return few.view(*few.shape[:-1], *[1] * (len(way.shape) - 1), -1)

    def _scaled(self, value: Tensor, way: Way) -> Tensor:
        for factor, reader, divides in way.factors:
            value = (torch.div if divides else torch.mul)(value, self._tensor(factor, reader))
        return value * way.scale

    def _dot_product_term(self, way: Way) -> Tensor:
        """(q W) . a, which makes up for the q . e that a dot product has lost."""
        assert way.partner is not None
        few, partner = self._few_features(way), self._tensor(*way.partner)
        self.projections.append((self.loads.slot(partner), len(self.weights) - 1))
        projected = self.loads.projection(partner, way.thin)
        return self._scaled((projected * few).sum(-1, keepdim=True), way)

    def _reduction(self, reduction: SegmentReduction) -> Tensor:
        node, recorder = reduction.node, self._recorder
        self.loads.segments_of(reduction)
        is_result = node not in self._region.on_segments
        how = Reduction(reduction.kind, reduction.initial, reduction.includes_initial, is_result)
        for way in self._ways_to(node):  # sum(p a), which the operator multiplies by the weight
            rows = self._scaled(self._few_features(way), way)
            rows = rows.expand(*[1] * (reduction.dim + 1), *way.shape[:-1], -1)
            thin = reduce_segments(recorder, rows, how, "float32")
            self.expansions.append((self._region.results.index(node), len(self.weights) - 1, thin))
        rows = self._tensor(reduction.values, node)
        return reduce_segments(recorder, rows, how, dtype_name(tensor(node).dtype))

    def _without_zero(self, total: Node, zero: Node, operands: list[Node]) -> Any:
        """What is left of a sum or a difference with a folded linear's zero."""
        other: Any = total.args[total.args[0] is zero]
        if other not in operands:  # a number
            return run_call(total, {zero: self._tensor(zero, total)})
        is_subtracted = call_named(total, "sub") and total.args[0] is zero
        return -self._tensor(other, total) if is_subtracted else self._tensor(other, total)

    def _call(self, node: Node, step: Step) -> Tensor | None:
        operands, shape, result = [*step.rows, *step.parameters], one_row(node, step.axis), None
        zeros = [operand for operand in operands if self._value(operand, node) is None]
        if not zeros:
            result = run_call(node, {operand: self._tensor(operand, node) for operand in operands})
        elif call_named(node, "add", "sub") and any(term not in zeros for term in node.args):
            result = self._without_zero(node, zeros[0], operands)  # any other call keeps the zero
        for way in self._ways_to(node):
            term = self._dot_product_term(way).reshape(shape)
            result = term if result is None else result + term
        return result if result is None or result.shape == shape else result.expand(shape)

    def _step(self, node: Node, step: Step) -> Tensor | None:
        if step.reduction:
            return self._reduction(step.reduction)
        if step.gather and not step.rows:
            return self.loads.gathered(step.gather)
        if step.gather:
            self.loads.index_of(step.gather)
        if step.kind is Kind.CALL:
            return self._call(node, step)
        if node in self._ways:
            return None
        if step.kind is Kind.LINEAR:
            terms = [self._tensor(operand, node) for operand in (*step.rows, *step.parameters)]
            terms += [term for thin in step.linears for term in self._thin_terms(thin)]
            return functools.reduce(torch.add, terms)
        [operand] = step.rows
        value = self._value(operand, node)
        return None if value is None else pass_on(node, step, value, self.loads)


def pass_on(node: Node, step: Step, value: Tensor, loads: Loads) -> Tensor:
    """Run a view or a dropout."""
    shape = one_row(node, step.axis)
    if step.kind is Kind.DROPOUT:
        kept, count = 1 - dropout_chance(node), len(shape) - step.axis - 1
        return value * (loads.dropout_mask(node, shape, count) * (1 / kept if kept else 0.0))
    value = value.detach() if call_named(node, "detach") else value
    return value.reshape(shape) if value.numel() == math.prod(shape) else value.expand(shape)


def as_output(recorder: Recorder, rows: Tensor, source: Source, dtype: torch.dtype) -> Output:
    """Writes `rows` as the transpose of a load from `source` would: a gather becomes a sum."""
    program, value = recorder.program, recorder.whole(rows)
    while program[value].op == "reshape":  # memory has no shape
        [value] = program[value].operands
    if isinstance(source, str):
        return Output(value, "edges" if source == "edge" else "total", dtype_name(dtype))
    total = program.add("segment_sum", program[value].shape, value, detail=(source, 0.0))
    return Output(total, "segments", dtype_name(dtype))


def _as_members_part(program: Program, output: Output, operand: Operand) -> Output:
    """A gradient that is still to be summed over the members, since they share its operand.

    A layer's is written as eager rounds it. Any other is not rounded before that sum.
    """
    value = program[output.value]
    rounding = program[value.operands[0]] if value.op == "dense" else value
    if output.kind == "edges" and rounding.op == "round":
        return output._replace(dtype=rounding.detail)
    return output if operand.is_expanded else output._replace(dtype="float32")


def record_gradients(
    recorder: Recorder,
    loads: Loads,
    results: list[Tensor],
    sources: list[Source],
    batch: Sequence[Size],
) -> dict[int, Output]:
    """By the operand's slot. The results' own gradients get the slots after the operands'."""
    flowing = [at for at, result in enumerate(results) if result.requires_grad]
    trained = [slot for slot, row in enumerate(loads.rows) if row.requires_grad]
    if not flowing:
        return {}
    grads = torch.autograd.grad(
        [results[at] for at in flowing],
        [loads.rows[slot] for slot in trained],
        [recorder.load(len(loads.rows) + at, sources[at], results[at].shape) for at in flowing],
        allow_unused=True,
    )
    outputs, has_batch = {}, not all(map(is_one, batch))
    for slot, grad in zip(trained, grads, strict=True):
        if grad is not None:
            operand = loads.operands[slot]
            outputs[slot] = as_output(recorder, grad, operand.source, operand.dtype)
            if has_batch and (operand.is_expanded or not operand.is_batched):
                outputs[slot] = _as_members_part(recorder.program, outputs[slot], operand)
    return outputs


def _record(region: Region, recorder: Recorder) -> Recording:
    run = _Forward(region, recorder)
    operands, on_edges = run.loads.operands, region.edge_results
    results = [run.values[node] for node in region.results] + [thin for *_, thin in run.expansions]
    dtypes = [tensor(node).dtype for node in region.results] + [torch.float32] * len(run.expansions)
    sources: list[Source] = ["edge" if node in on_edges else RECEIVERS for node in region.results]
    sources += [RECEIVERS] * len(run.expansions)
    forward = [
        as_output(recorder, rows, source, dtype)
        if source == "edge"
        else Output(recorder.row(rows).value, "segments", dtype_name(dtype))
        for rows, source, dtype in zip(results, sources, dtypes, strict=True)
    ]

    gradients = record_gradients(recorder, run.loads, results, sources, region.batch)

    # The operator makes the projections, so their slots follow those of the tensors it is given.
    order = sorted(range(len(operands)), key=lambda slot: operands[slot].emit is None)
    slots = {slot: position for position, slot in enumerate(order)}
    recorder.program.renumber_loads(slots)
    is_precise = all(operand.dtype.itemsize != 2 for operand in operands)
    recipe = Recipe(
        schedule(
            recorder.program,
            forward,
            [*gradients.values()],
            len(operands) + len(results),
            is_precise,
        ),
        features=tuple(operand.features for operand in operands if operand.emit),
        shapes=tuple(features(node, region.steps[node].axis) for node in region.results),
        differentiable=tuple(at for at, result in enumerate(results) if result.requires_grad),
        gradients=tuple(slots[slot] for slot in gradients),
        projections=tuple((slots[slot], weight) for slot, weight in run.projections),
        expansions=tuple((result, weight) for result, weight, _ in run.expansions),
    )
    read = {slot for launch in recipe.schedule.backward for slot in launch.operands}
    read |= {slot for slot, _ in recipe.projections if gradients}
    emits = [operand.emit for operand in operands if operand.emit]
    return Recording(recipe, emits, run.weights, run.loads.indices, read)


def record(region: Region) -> Recording:
    """Raises `UnsupportedError` where the steps can each be recorded, but not together."""
    with internals.plain_eager_mode(), Recorder() as recorder:
        return _record(region, recorder)
