"""Where Dynamo broke the graph, why, and how much code then runs uncompiled."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from meshfuse.graph.decisions import users_line
from meshfuse.internals import LoggedBreak

_MAX_REASON = 240


class Break(NamedTuple):
    line: str  # "path:number" in the user's code
    reason: str
    uncompiled: str  # "this line", "its function", or "all of" a call such as `checkpoint`


def _first_sentence(reason: str) -> str:
    return re.split(r"(?<!e\.g)\.(?: |$)", reason)[0][:_MAX_REASON]


def _extent(logged: LoggedBreak) -> tuple[int, str]:
    if logged.operator:
        return 2, f"all of {logged.operator.rpartition('.')[2]}"
    return (1, "its function") if logged.skips_frame else (0, "this line")


def breaks_of(log: Iterable[LoggedBreak]) -> list[Break]:
    """One for each cause. Dynamo meets a break again in each function on the way to it."""
    extents: dict[tuple[str, str], tuple[int, str]] = {}
    lines: dict[str, str] = {}  # by the innermost frame, which is all that a repeat names
    for logged in log:
        innermost = "".join(re.findall(r'File ".+", line \d+', logged.trace)[-1:])
        line = lines.setdefault(innermost, users_line(logged.trace))
        cause = line, _first_sentence(logged.reason)
        extents[cause] = max(extents.get(cause, (0, "")), _extent(logged))
    return [Break(*cause, extent) for cause, (_, extent) in extents.items()]
