"""Running a region on one row, forward and backward, to get its row program and its stages."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.editor import Editor
from meshfuse.graph.values import row_width, tensor
from meshfuse.ops.dense_layers import Recipe, dense_layers
from meshfuse.passes.fuse.dense_layers.layers import Layer, Product
from meshfuse.passes.fuse.messages.emit import Emitter
from meshfuse.passes.fuse.messages.loads import Emit, Index, Loads, Operand
from meshfuse.passes.fuse.messages.record import as_output, pass_on, record_gradients
from meshfuse.passes.fuse.messages.region import Region
from meshfuse.passes.fuse.messages.steps import Kind, Step, features, one_row, run_call
from meshfuse.rows.dense.recording import dense, rounded
from meshfuse.rows.dense.schedule import schedule
from meshfuse.rows.program import Output, Source, UnsupportedError, dtype_name, squeezed
from meshfuse.rows.recorder import Recorder


class Recording(NamedTuple):
    recipe: Recipe
    operands: list[Emit]
    indices: list[Index]


def _can_arrive_rounded(product: Product, piece: Node, layer: Layer) -> bool:
    """Whether an earlier row program makes float32 rows for this matmul alone, as autocast's summed
    messages are. Those rows and their gradient can then pass between the two in half precision."""
    is_result = piece.target is operator.getitem and piece.all_input_nodes[0].target is dense_layers
    is_wider = tensor(piece).itemsize > layer.dtype.itemsize
    is_exclusive = all(len(node.users) == 1 for node in (piece, *product.skipped))
    return is_result and is_wider and is_exclusive and piece not in layer.addends


class _Forward:
    def __init__(self, region: Region, recorder: Recorder, editor: Editor) -> None:
        self._recorder, self._editor = recorder, editor
        self.loads = Loads(recorder, any(tensor(node).requires_grad for node in region.results))
        self.values: dict[Node, Tensor] = {}
        self.copies: set[int] = set()  # of inputs that the program may write to later
        self.sources: list[Source] = [self.loads.segments_of(root) for root in region.roots]
        self.sources += ["edge"] * len(region.edge_results)
        for node, step in region.steps.items():
            self.values[node] = self._step(node, step)

    def _value(self, operand: Node, step: Step) -> Tensor:
        return self.values[operand] if operand in self.values else self.loads.operand(operand, step)

    def _multiply(self, product: Product, at: int, layer: Layer) -> Tensor:
        """Each use of a weight has a slot of its own, and autograd adds up their gradients."""
        linear, piece, name = product.linear, product.pieces[at], dtype_name(layer.dtype)
        widths = tuple(int(tensor(each).shape[-1]) for each in product.pieces)
        emit = functools.partial(Emitter.weight_block, linear=linear, widths=widths, at=at)
        shape, given = (row_width(linear.node), widths[at]), tensor(linear.weight)
        # A weight with a side of one is a vector, which is loaded as any parameter is.
        count = 1 + (1 in shape)
        operand = Operand(emit, "parameter", shape, count, given.dtype, given.requires_grad)
        weight = self.loads.load(len(self.loads.rows), operand)
        x = self._input(product, piece, layer)
        result: Tensor = dense(self._recorder, x, weight, self.loads.slot(weight), name)
        return result

    def _input(self, product: Product, piece: Node, layer: Layer) -> Tensor:
        if _can_arrive_rounded(product, piece, layer):
            return self.loads.converted(piece, layer, layer.dtype)
        x = self._value(piece, layer)
        if product.is_copied and self._editor.may_change_later(piece, product.linear.node):
            x = rounded(self._recorder, x, dtype_name(layer.dtype))
            self.copies.add(self._recorder.row(x).value)
        return x

    def _step(self, node: Node, step: Step) -> Tensor:
        if isinstance(step, Layer):
            terms = [
                self._multiply(p, at, step) for p in step.products for at in range(len(p.pieces))
            ]
            terms += [self._value(addend, step) for addend in step.addends]
            total: Tensor = rounded(
                self._recorder, functools.reduce(torch.add, terms), dtype_name(step.dtype)
            )
            return total
        if step.gather:
            return self.loads.gathered(step.gather)
        operands = {each: self._value(each, step) for each in (*step.rows, *step.parameters)}
        if step.kind is Kind.CALL:
            return torch.broadcast_to(run_call(node, operands), one_row(node, step.axis))
        [value] = operands.values()
        return value if step.reduction else pass_on(node, step, value, self.loads)


def _record(region: Region, recorder: Recorder, editor: Editor) -> Recording:
    run, program = _Forward(region, recorder, editor), recorder.program
    layer = next(step for step in region.steps.values() if isinstance(step, Layer))
    results = [run.values[result] for result in region.results]
    dtypes = [tensor(result).dtype for result in region.results]
    forward = [*map(functools.partial(as_output, recorder), results, run.sources, dtypes)]
    means = [(at, run.loads.segments_of(root)) for at, root in enumerate(region.roots) if root.mean]
    for at, _ in means:
        total = program[forward[at].value]
        mean = program.add("segment_mean", total.shape, *total.operands, detail=total.detail)
        forward[at] = Output(mean, "segments", forward[at].dtype)
    gradients = record_gradients(recorder, run.loads, results, run.sources, region.batch)
    outputs = [*forward, *gradients.values()]
    for value in map(program.__getitem__, program.cone(output.value for output in outputs)):
        if len(squeezed(value.shape)) > 1 and value.op != "outer":
            raise UnsupportedError("it cuts a row into several axes")
    slots = [*map(dtype_name, [*(operand.dtype for operand in run.loads.operands), *dtypes])]
    phases = schedule(
        program, forward, [*gradients.values()], slots, dtype_name(layer.dtype), run.copies
    )
    recipe = Recipe(
        *phases,
        features=tuple(operand.features for operand in run.loads.operands),
        shapes=tuple(features(each, region.steps[each].axis) for each in region.results),
        dtypes=tuple(map(dtype_name, dtypes)),
        means=tuple(means),
        differentiable=tuple(at for at, result in enumerate(results) if result.requires_grad),
        gradients=tuple(gradients),
    )
    return Recording(
        recipe, [each.emit for each in run.loads.operands if each.emit], run.loads.indices
    )


def record(region: Region, editor: Editor) -> Recording:
    """Raises `UnsupportedError` where the steps can each be recorded, but not together."""
    with internals.plain_eager_mode(), Recorder() as recorder:
        return _record(region, recorder, editor)
