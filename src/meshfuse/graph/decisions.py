"""The record of what each pass did, at which line of the user's code, and why."""

import functools
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')
# Not the user's code. For an imported model, the line is that of its node.
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "onnx", ""),
)


class Decline(Exception):
    """Raised by a rule, before it edits anything, with the reason why it leaves a match alone."""


class Decision(NamedTuple):
    rule: str
    line: str  # "path:number" in the user's code
    reason: str


class Sketch(NamedTuple):
    """A call, as the report draws it."""

    name: str
    line: str
    is_ours: bool
    sources: tuple[int, ...]  # the positions of the calls that it reads


def source_line(node: Node) -> str:
    """The innermost line outside PyTorch that led to `node`."""
    return _innermost(node.meta.get("stack_trace") or "")


def sketch(graph: Graph, calls: list[Sketch]) -> None:
    """Add the calls of `graph` to `calls`."""
    positions: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op.startswith("call"):
            positions[node] = len(calls)
            name = getattr(node.target, "__name__", str(node.target)).removesuffix(".default")
            sources = tuple(positions[n] for n in node.all_input_nodes if n in positions)
            is_ours = str(node.target).startswith("meshfuse.")
            calls.append(Sketch(name, source_line(node), is_ours, sources))


@functools.lru_cache(4096)
def _innermost(trace: str) -> str:
    frames = _FRAME.findall(trace)
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return ":".join(own[-1]) if own else "unknown"


@dataclass
class Record:
    applied: list[Decision] = field(default_factory=list)
    declined: list[Decision] = field(default_factory=list)
    noted: list[Decision] = field(default_factory=list)  # edits by the passes after the rules
    before: list[Sketch] = field(default_factory=list)
    after: list[Sketch] = field(default_factory=list)
    graphs: int = 0

    def apply(self, rule: str, node: Node, what: str) -> None:
        self.applied.append(Decision(rule, source_line(node), what))

    def note(self, name: str, node: Node, what: str) -> None:
        self.noted.append(Decision(name, source_line(node), what))

    def decline(self, rule: str, node: Node, reason: str) -> None:
        self.declined.append(Decision(rule, source_line(node), reason))
