"""Folding each chain of calls that only move data into one gather.

    take(reshape(received[a:b]), i)                     ->   received[j]
    join(take(u, i1), take(u, i2), ...)                 ->   u[j]
    where(m1, take(y1, i1), 0) + where(m2, take(y2, i2), 0) + ...   ->   y[j], for pieces of y

grudge restricts, packs, unpacks and lifts every component for every neighbour, and `batch` shares
only the arithmetic between. The indices are known, so the rest can be done now: each element of a
*table*, a node that is really computed, gets an address, and the moves are run on the addresses.
Address 0 is the number zero. Near miss: a sum in which two terms reach the same element.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.arraycontext.tracing import Trace, run
from meshfuse.graph.values import example, tensor
from meshfuse.ops.concat_split import cut, join

_VIEWS = ("reshape", "permute", "expand", "select", operator.getitem)
_JOINS = (torch.cat, join)
_TABLE_BITS = 40  # an address is the table's number, and below it the position in the table
_POSITION = (1 << _TABLE_BITS) - 1


def _is_piece(node: Node) -> bool:
    return node.target is operator.getitem and getattr(node.args[0], "target", None) is cut


class _Folder:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.constants = trace, trace.constants
        self.tables: dict[Node, int] = {}
        self.moves: dict[Node, Tensor] = {}  # addresses, until their last reader has been visited
        self.unread: dict[Node, int] = {}  # how many readers of a move are still to come
        self.built: dict[Node, Node] = {}

    def _addresses(self, node: Node) -> Tensor:
        if node in self.moves:
            return self.moves[node]
        if _is_piece(node):
            whole, lengths, axis = node.all_input_nodes[0].args
            return self._addresses(whole).split(lengths, axis)[node.args[1]]  # type: ignore[arg-type]
        if node.target in _VIEWS and len(node.all_input_nodes) == 1:
            return self._run(node)
        like = tensor(node)
        first = self.tables.setdefault(node, len(self.tables) + 1) << _TABLE_BITS
        return torch.arange(first, first + like.numel(), device=like.device).view(like.shape)

    def _run(self, node: Node) -> Tensor:
        target = torch.cat if node.target is join else node.target
        return run(target, map_arg(node.args, self._addresses))

    def _is_zero(self, node: Any) -> bool:
        return node in self.constants and not self.constants[node].any()

    def _follow(self, node: Node) -> Tensor | None:
        """The addresses of `node`, if it only moves data and takes part in a gather."""
        arguments: Any = node.args
        sources = node.all_input_nodes
        if node.target is torch.take and arguments[1] in self.constants:
            return torch.take(self._addresses(arguments[0]), self.constants[arguments[1]])
        if node.target in _VIEWS and len(sources) == 1 and sources[0] in self.moves:
            return self._run(node)
        if node.target in _JOINS and all(tensor(n).dtype == tensor(node).dtype for n in sources):
            moved = [each for each in sources if each in self.moves or _is_piece(each)]
            return self._run(node) if 2 * len(moved) > len(sources) else None
        if node.target is torch.where and arguments[0] in self.constants:
            if arguments[1] in self.moves and self._is_zero(arguments[2]):
                chosen = self.constants[arguments[0]] * self.moves[arguments[1]]
                return chosen.expand(tensor(node).shape)
        elif node.target is operator.add:
            terms = [self.moves[each] for each in arguments if each in self.moves]
            if len(terms) == 1 and any(map(self._is_zero, arguments)):  # an empty boundary
                return terms[0].expand(tensor(node).shape)
            if len(terms) == 2 and not torch.logical_and(*terms).any():
                return terms[0] + terms[1]
        return None

    def _constant(self, value: Tensor) -> Node:
        return self.trace.as_node(self.trace.shared(value.contiguous()))

    def _emit(self, target: Any, *arguments: Any) -> Node:
        return self.trace.add_call(target, arguments)

    def _reshaped(self, node: Node, shape: Iterable[int]) -> Node:
        shape = tuple(shape)
        return node if tensor(node).shape == shape else self._emit("reshape", node, shape)

    def _gather(self, table: Node, positions: Tensor) -> Node:
        size, count = tensor(table).numel(), positions.numel()
        first = int(positions.flatten()[0])
        run_of = torch.arange(first, first + count, device=positions.device)
        if not torch.equal(positions.flatten(), run_of):
            index = self._constant(positions.int() if size < 1 << 31 else positions)
            return self._emit(internals.UNCHECKED_INDEX, self._reshaped(table, [size]), [index])
        if count < size:
            rows = slice(first, first + count)
            table = self._emit(operator.getitem, self._reshaped(table, [size]), rows)
        return self._reshaped(table, positions.shape)

    def _build(self, addresses: Tensor, like: Tensor) -> Node:
        owners, positions = addresses >> _TABLE_BITS, addresses & _POSITION
        used = set(torch.bincount(owners.flatten()).nonzero().flatten().tolist())
        tables = {number: table for table, number in self.tables.items() if number in used}
        if not tables:
            return self._constant(torch.zeros(like.shape, dtype=like.dtype, device=like.device))
        if len(tables) > 1:  # put side by side what is needed of each
            parts, offset = [], 0
            for number, table in tables.items():
                is_read, size = owners == number, tensor(table).numel()
                wanted = positions[is_read]
                if 2 * len(wanted) < size:
                    parts.append(self._gather(table, wanted))
                    wanted = torch.arange(len(wanted), device=like.device)
                else:
                    parts.append(self._reshaped(table, [size]))
                positions[is_read] = wanted + offset
                offset += tensor(parts[-1]).numel()
            table = self._emit(torch.cat, parts, 0)
        else:
            [table] = tables.values()
        result = self._gather(table, positions)
        if 0 in used:
            zero = self._constant(torch.zeros((), dtype=like.dtype, device=like.device))
            result = self._emit(torch.where, self._constant(owners != 0), result, zero)
        return result

    def _fold_constants(self, node: Node) -> bool:
        """`batch` joins the constants of its subgraphs, and computes with them."""
        sources = node.all_input_nodes
        is_known = sources and all(source in self.constants for source in sources)
        if not is_known or internals.is_collective(node.target):
            return False
        value = run(node.target, map_arg(node.args, self.constants.__getitem__))
        if not isinstance(value, Tensor):
            return False
        node.replace_all_uses_with(self._constant(value))
        return True

    def visit(self, node: Node) -> None:
        sources = node.all_input_nodes
        is_tensor = isinstance(example(node), Tensor) and node.op != "output"
        if node.op != "output" and self._fold_constants(node):
            return
        if is_tensor and (addresses := self._follow(node)) is not None:
            self.moves[node], self.unread[node] = addresses, len(node.users)
        else:
            for source in filter(self.moves.__contains__, sources):
                if source not in self.built:
                    with self.trace.graph.inserting_before(node):
                        self.built[source] = self._build(self.moves[source], tensor(source))
                node.replace_input_with(source, self.built[source])
        for source in filter(self.moves.__contains__, sources):
            self.unread[source] -= 1
            if not self.unread[source]:
                del self.moves[source]


def fold_gathers(trace: Trace) -> None:
    """What it replaces stays in the graph, unused."""
    folder = _Folder(trace)
    for node in list(trace.graph.nodes):
        if node.op != "placeholder":
            folder.visit(node)
