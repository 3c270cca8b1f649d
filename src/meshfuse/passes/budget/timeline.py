"""The memory of a training step, call by call, for a given set of saved tensors."""

import operator
from collections.abc import Iterable, Set
from itertools import accumulate

from torch import Tensor
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.estimates import likely_size
from meshfuse.graph.traced import viewed
from meshfuse.graph.values import example


def size_in_bytes(node: Node) -> int:
    value = example(node)
    return likely_size(value.numel(), node) * value.itemsize if isinstance(value, Tensor) else 0


class Timeline:
    def __init__(self, joint: internals.Joint) -> None:
        nodes = [node for node in joint.graph.nodes if node.op != "output"]
        self._position = {node: at for at, node in enumerate(nodes)}
        self._operands = {node: node.all_input_nodes for node in nodes}
        # PyTorch lists `getitem` too, but a call with several results has written them all.
        fusible = internals.fusible_calls(joint.graph)
        self._fusible = {
            node
            for node in fusible
            if node.target is not operator.getitem or node.all_input_nodes[0] in fusible
        }
        # The node whose memory each one is. Inputs are there in any case, and count for nothing.
        self.owner = {node: viewed(node) for node in nodes}
        self.bytes = {node: size_in_bytes(node) * (node.op == "call_function") for node in nodes}
        outputs = joint.graph.output_node().all_input_nodes
        self._results = [node for node in outputs if node in joint.forward]
        self._gradients = [node for node in outputs if node not in joint.forward]
        calls = (node for node in joint.tangents if node.op == "call_function")
        self._start = min(map(self._position.__getitem__, calls), default=0)

    def needed(self, wanted: Iterable[Node], at_hand: Set[Node]) -> list[Node]:
        """In the graph's order, the calls that compute `wanted` from what is at hand."""
        found, pending = set(), list(wanted)
        while pending:
            if (node := pending.pop()) not in found and node not in at_hand:
                found.add(node)
                pending += self._operands[node]
        return sorted(found, key=self._position.__getitem__)

    def backward(self, saved: Set[Node]) -> list[Node]:
        """Its calls. Each of forward's is computed again just before it is first needed."""
        done, calls = set(saved), []
        for node in self.needed(self._gradients, saved):
            if self._position[node] >= self._start or node in self._gradients:
                calls += (step := self.needed([node], done))
                done.update(step)
        return calls

    def peak(self, saved: Set[Node]) -> int:
        """The most bytes that are allocated at once, with forward's results and the gradients."""
        births: list[tuple[int, int]] = []  # for each tensor, when it is allocated and its size
        deaths: list[int] = []
        holds: dict[Node, tuple[int, ...]] = {}  # the tensors that a node's value keeps alive
        forward, backward = self.needed([*self._results, *saved], set()), self.backward(saved)
        end, now = len(forward) + len(backward), 0
        for calls, returned, kept in (
            (forward, self._results, saved),
            (backward, self._gradients, ()),
        ):
            fused = self._fused(calls, {*returned, *kept})
            made_at: dict[Node, int] = {}
            for node in calls:
                made_at[node] = now
                read = tuple({at for operand in self._operands[node] for at in holds[operand]})
                is_item = node.target is operator.getitem
                for at in () if is_item else read:
                    deaths[at] = max(deaths[at], now)
                if node in fused:
                    holds[node] = read
                elif self.owner[node] is not node:
                    holds[node] = holds[self._operands[node][0]]
                else:  # a call's results are all allocated when it runs
                    holds[node] = (len(births),)
                    born = made_at.get(self._operands[node][0], now) if is_item else now
                    births.append((born, self.bytes[node]))
                    deaths.append(now)
                now += 1
            for at in (at for node in returned for at in holds[node]):
                deaths[at] = end
        changes = [0] * (end + 2)
        for (born, size), died in zip(births, deaths, strict=True):
            changes[born] += size
            changes[died + 1] -= size
        return max(accumulate(changes))

    def _fused(self, calls: list[Node], kept: Set[Node]) -> set[Node]:
        """The pointwise calls that Inductor computes inside their only reader."""
        readers: dict[Node, list[Node]] = {node: [] for node in calls}
        for node in calls:
            for operand in filter(readers.__contains__, self._operands[node]):
                readers[operand].append(node)

        def is_inlined(node: Node) -> bool:
            if node in kept or node not in self._fusible or len(readers[node]) != 1:
                return False
            [reader] = readers[node]
            return (
                is_inlined(reader) if self.owner[reader] is not reader else reader in self._fusible
            )

        return set(filter(is_inlined, calls))
