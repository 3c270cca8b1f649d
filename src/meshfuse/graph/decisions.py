"""The record of what each rule did, at which line of the user's code, and why."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Decline(Exception):
    """Raised by a rule, before it edits anything, with the reason why it leaves a match alone."""


class Decision(NamedTuple):
    rule: str
    line: str  # "path:number" in the user's code
    reason: str


def source_line(node: Node) -> str:
    """The innermost line outside PyTorch that led to `node`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(own[-1]) if own else "unknown"


@dataclass
class Record:
    applied: list[Decision] = field(default_factory=list)
    declined: list[Decision] = field(default_factory=list)
    nodes_before: int = 0
    nodes_after: int = 0

    def apply(self, rule: str, node: Node, what: str) -> None:
        self.applied.append(Decision(rule, source_line(node), what))

    def decline(self, rule: str, node: Node, reason: str) -> None:
        self.declined.append(Decision(rule, source_line(node), reason))
