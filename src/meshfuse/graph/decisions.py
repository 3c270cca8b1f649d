"""The record of what each pass did, at which line of the user's code, and why."""

import functools
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')
# Never the user's code. For an imported model, the line is that of its node.
_OWN_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "onnx", ""),
)
# PyTorch Geometric writes each layer's `propagate` to a temporary file.
_GENERATED = re.compile(r"_(propagate|edge_updater)_\w+\.py$|torch_geometric\.nn\.sequential_")
# Libraries of layers and helpers, whose lines are the same for every model that uses them.
_BUILDING_BLOCKS = re.compile(r"[/\\](torch_(geometric|scatter|sparse|cluster)|einops)[/\\]")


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
    """The line of the user's code that led to `node`.

    A model that is all PyTorch's, such as a `Sequential`, has none. Its submodule is named instead.
    """
    trace, modules = node.meta.get("stack_trace") or "", node.meta.get("nn_module_stack")
    line = users_line(trace)
    if modules and (line == "unknown" or line.startswith(_OWN_FOLDERS[0])):
        path, kind = [*modules.values()][-1]
        return f"{_submodule_name(path)} ({getattr(kind, '__name__', kind)})".lstrip()
    return line


def _submodule_name(path: str) -> str:
    """`layers.0`, from Dynamo's way to get at it, such as `L['fn']._modules['layers'][0]`."""
    words = [w for w in re.findall(r"\w+", path) if w not in ("getattr", "_modules")]
    return ".".join(words[2:])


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
def users_line(trace: str) -> str:
    """The innermost line of a traceback that is in no library of building blocks.

    If the model is itself such a block, it is the line of its own `forward`.
    """
    frames = _FRAME.findall(trace)
    written = [f for f in frames if not (f[0].startswith(_OWN_FOLDERS) or _GENERATED.search(f[0]))]
    own = [frame for frame in written if not _BUILDING_BLOCKS.search(frame[0])]
    chosen = own or written[:1] or frames
    return ":".join(chosen[-1]) if chosen else "unknown"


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
