"""From a checked graph to a `Program`.

A node is computed in one of three ways. Small constants are folded now. What depends only on them
and on shapes is computed on the host in each call. The rest are calls on tensors.
"""

import ast
from collections import ChainMap
from itertools import count
from pathlib import Path
from typing import Any

import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from torch import nn

from meshfuse.onnx import program as syntax
from meshfuse.onnx.errors import NODE_ERRORS, ModelError
from meshfuse.onnx.host import Place
from meshfuse.onnx.inputs import declared_inputs
from meshfuse.onnx.limits import check_size
from meshfuse.onnx.operators import OPERATORS
from meshfuse.onnx.operators.table import Form, Operator, Role
from meshfuse.onnx.reading import read_tensor
from meshfuse.onnx.structure import describe, ordered
from meshfuse.onnx.support import attribute_value, operator_name, standard_opset
from meshfuse.onnx.usage import Usage
from meshfuse.onnx.values import Store, Stored, Value, Variable, host_of, known

Scope = ChainMap[str, Value]
Inputs = list[Value | None]  # None for an optional one that is left out

_CPU = Place(torch.device("cpu"), None)
_SHAPE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1, "Resize": 3}


def _used(names: Any) -> list[str]:
    """Without the optional ones that are left out at the end."""
    names = list(names)
    while len(names) > 1 and not names[-1]:
        names.pop()
    return names


def _fits_host(form: Form, inputs: Inputs) -> bool:
    return all(
        value is None or value.on_host or form.input(position).role is Role.OPERAND
        for position, value in enumerate(inputs)
    )


def _check_inputs(node: NodeProto, operator: Operator, inputs: Inputs) -> None:
    for attribute in node.attribute:
        if attribute.name == "shape":  # of a random tensor
            check_size(f"the result of {describe(node)}", attribute.ints, 1)
    for position, value in enumerate(inputs):
        if value is None and not operator.main.input(position).is_optional:
            raise ModelError(f"{describe(node)} lacks its input number {position + 1}")
        if isinstance(value, Stored) and _SHAPE_INPUTS.get(node.op_type) == position:
            check_size(f"the result of {describe(node)}", host_of(value.tensor).items, 1)


class _Lowering:
    def __init__(self, model: ModelProto, path: Path) -> None:
        self.path, self.opset = path, standard_opset(model)
        self.usage, self.store = Usage(model.graph), Store()
        self._numbers = count()

    def new_variable(self, on_host: bool = False) -> Variable:
        return Variable(f"v{next(self._numbers)}", on_host)

    def block(self, graph: GraphProto, scope: Scope, line: int | None = None) -> list[ast.stmt]:
        """The statements of a graph, whose values join `scope`. A branch is all on one `line`."""
        nodes = ordered(graph, scope)
        for proto in graph.initializer:
            scope[proto.name] = self._initialiser(proto)
        body = []
        for position, node in nodes:
            if (statement := self._node(node, scope, line or position + 1)) is not None:
                body.append(syntax.at_line(statement, line or position + 1))
        return body

    def _initialiser(self, proto: TensorProto) -> Stored:
        tensor = read_tensor(proto, self.path)
        if self.usage.is_statistic(proto.name):
            return Stored(proto.name, tensor, is_state=True)
        if self.usage.is_weight(proto.name, tensor):
            return Stored(proto.name, nn.Parameter(tensor), is_state=True)
        return Stored(proto.name, tensor)

    def _constant(self, node: NodeProto) -> Stored:
        if len(node.attribute) != 1:
            raise ModelError(f"{describe(node)} must have exactly one value")
        name, value = node.attribute[0].name, attribute_value(node.attribute[0])
        if name == "value":
            return Stored(node.output[0], read_tensor(value, self.path))
        dtype = torch.int64 if name.startswith("value_int") else torch.float32
        return Stored(node.output[0], torch.tensor(value, dtype=dtype, device="cpu"))

    def _node(self, node: NodeProto, scope: Scope, line: int) -> ast.stmt | None:
        if node.op_type == "Constant":
            scope[node.output[0]] = self._constant(node)
            return None
        if node.op_type == "If":
            return self._choice(node, scope, line)
        operator, outputs = OPERATORS[operator_name(node)], _used(node.output)
        inputs = [scope[name] if name else None for name in _used(node.input)]
        _check_inputs(node, operator, inputs)
        if node.op_type == "Identity" and inputs[0] is not None:
            scope[outputs[0]] = inputs[0]
            return None
        on_host = operator.on_host is not None and _fits_host(operator.on_host, inputs)
        if operator.grows:  # to any size, so only where a shape is being computed
            on_host = on_host and outputs[0] in self.usage.sizes
        elif operator.on_host and operator.on_tensors:
            constants = [v for v in inputs if isinstance(v, Stored) and v.on_host]
            if len(constants) == len(inputs):
                scope.update(self._fold(node, operator.on_tensors, constants))
                return None
        form = operator.on_host if on_host and operator.on_host else operator.main
        return self._call(node, form, inputs, scope, on_host)

    def _keywords(self, node: NodeProto, form: Form) -> dict[str, Any]:
        keywords = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
        for name, value in keywords.items():
            if isinstance(value, TensorProto):
                if (tensor := read_tensor(value, self.path)).numel() != 1:
                    raise ModelError(f"the {name} of {describe(node)} must have one element")
                keywords[name] = host_of(tensor)
        context = {"opset": self.opset, "outputs": len(_used(node.output)), "place": _CPU}
        return keywords | {name: context[name] for name in context if name in form.parameters}

    def _fold(self, node: NodeProto, form: Form, inputs: list[Stored]) -> dict[str, Value]:
        arguments = []
        for position, value in enumerate(inputs):
            constant = known(value, form.input(position).role)
            arguments.append(value.tensor if constant is None else constant)
        keywords = self._keywords(node, form)
        try:
            results = form.function(*arguments, **keywords)
        except NODE_ERRORS as error:
            raise ModelError(f"{describe(node)} fails on its constant inputs: {error}") from error
        results = results if "outputs" in form.parameters else [results]
        pairs = zip(_used(node.output), results, strict=True)
        return {name: Stored(name, result.clone()) for name, result in pairs}

    def _call(
        self, node: NodeProto, form: Form, inputs: Inputs, scope: Scope, on_host: bool
    ) -> ast.stmt:
        arguments = [
            syntax.literal(None) if value is None else self.store.read(value, form.input(at).role)
            for at, value in enumerate(inputs)
        ]
        keywords = {
            name: syntax.variable(name) if isinstance(value, Place) else syntax.literal(value)
            for name, value in self._keywords(node, form).items()
        }
        results = [self.new_variable(on_host) for _ in _used(node.output)]
        scope.update(zip(node.output, results, strict=False))
        targets = [result.identifier for result in results]
        return syntax.assignment(
            targets if "outputs" in form.parameters else targets[0],
            syntax.call(form.identifier, *arguments, **keywords),
        )

    def _choice(self, node: NodeProto, scope: Scope, line: int) -> ast.stmt:
        graphs = {attribute.name: attribute.g for attribute in node.attribute}
        bodies, results = [], []
        for graph in (graphs["then_branch"], graphs["else_branch"]):
            if graph.input or len(graph.output) != len(node.output) or not node.input[0]:
                raise ModelError(f"the branches of {describe(node)} do not fit it")
            bodies.append(self.block(graph, inner := scope.new_child(), line))
            results.append([inner[value.name] for value in graph.output])
        for name, *values in zip(node.output, *results, strict=True):
            scope[name] = result = self.new_variable(all(value.on_host for value in values))
            for body, value in zip(bodies, values, strict=True):
                read = self.store.read(value, Role.HOST if result.on_host else Role.TENSOR)
                body.append(syntax.assignment(result.identifier, read))
        return ast.If(self.store.read(scope[node.input[0]], Role.NUMBER), *bodies)

    def output(self, value: Value) -> ast.expr:
        """Row-major, and never the module's own tensor."""
        result = syntax.call("row_major", self.store.read(value, Role.TENSOR))
        return syntax.call(syntax.member(result, "clone")) if isinstance(value, Stored) else result


def lower(model: ModelProto, path: Path) -> tuple[syntax.Program, nn.Module]:
    """The program, and the tensors that it reads as `self.weights`."""
    lowering, graph = _Lowering(model, path), model.graph
    inputs = declared_inputs(graph)
    given = {name: lowering.new_variable() for name, _, _ in inputs}
    scope: Scope = ChainMap(dict(given))
    nodes = lowering.block(graph, scope)

    this, *others = map(syntax.variable, ("self", "args", "kwargs", "place"))
    bound = syntax.call("bind", syntax.literal(inputs), *others)
    opening = [
        syntax.assignment("place", syntax.call(syntax.member(this, "_place"))),
        syntax.assignment("weights", syntax.member(this, "weights")),
        syntax.assignment([value.identifier for value in given.values()], bound),
    ]
    results = [lowering.output(scope[value.name]) for value in graph.output]
    closing = ast.Return(ast.Tuple(results, ast.Load()))
    *opening, closing_line = (syntax.at_line(s, len(graph.node) + 1) for s in (*opening, closing))
    variables = {value.identifier for value in scope.values() if isinstance(value, Variable)}
    program = syntax.Program(
        syntax.freeing([*opening, *nodes, closing_line], variables),
        inputs,
        tuple(value.name for value in graph.output),
        tuple(map(describe, graph.node)),
    )
    return program, lowering.store.module
