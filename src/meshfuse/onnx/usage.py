"""What a value's readers make of it: a size, a plain number or a weight."""

from collections import defaultdict

from onnx import GraphProto, NodeProto
from torch import Tensor

from meshfuse.onnx.operators import OPERATORS
from meshfuse.onnx.operators.table import Role
from meshfuse.onnx.reading import graphs_in
from meshfuse.onnx.support import operator_name

MAX_CONSTANT_ITEMS = 16  # of a constant that takes part in shape arithmetic: the pads of 8 axes


class Usage:
    """By name, over a graph and its branches."""

    def __init__(self, graph: GraphProto) -> None:
        nodes = [node for part in graphs_in(graph) for node in part.node]
        self._makers = {name: node for node in nodes for name in node.output}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in nodes:
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
        self.sizes = self._sizes(nodes)

    def _sizes(self, nodes: list[NodeProto]) -> set[str]:
        """What an operator needs as Python numbers, and the arithmetic that leads there."""
        pending = [
            name
            for node in nodes
            if (operator := OPERATORS.get(operator_name(node)))
            for position, name in enumerate(node.input)
            if operator.main.input(position).role in (Role.NUMBER, Role.NUMBERS)
        ]
        pending += [node.input[0] for node in nodes if node.op_type == "If"]
        sizes = {""}
        while pending:
            if (name := pending.pop()) in sizes:
                continue
            sizes.add(name)
            maker = self._makers.get(name)
            if maker and (operator := OPERATORS.get(operator_name(maker))) and operator.on_host:
                for position, source in enumerate(maker.input):
                    if operator.on_host.input(position).role is not Role.OPERAND:
                        pending.append(source)
        return sizes - {""}

    def _takes_a_number(self, node: NodeProto, position: int) -> bool:
        """Whether this input is a factor, an exponent, or the epsilon that is added to a mean."""
        if node.op_type == "Add":
            other = self._makers.get(node.input[1 - position])
            return other is not None and other.op_type == "ReduceMean"
        return node.op_type in ("Mul", "Div", "Pow")

    def is_weight(self, name: str, value: Tensor) -> bool:
        """Whether an initialiser is to be trained. Exporters store 2, ½ and epsilon as such too."""
        if not value.is_floating_point() or value.itemsize == 1 or value.ndim == 0:
            return False
        if name in self.sizes and value.numel() <= MAX_CONSTANT_ITEMS:
            return False
        return value.numel() != 1 or not all(self._takes_a_number(*r) for r in self._readers[name])

    def is_statistic(self, name: str) -> bool:
        """Whether it is a running mean or variance, which is kept but gets no gradient."""
        readers = self._readers[name]
        return any(node.op_type == "BatchNormalization" and at >= 3 for node, at in readers)
