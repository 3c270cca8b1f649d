"""Dynamo's graph breaks, which it tells only to its log."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

_LOGGING_MODULES = ("symbolic_convert", "convert_frame")
_PLACE = re.compile(r"in user code at (.+):(\d+)$", re.MULTILINE)
# A heading, and the indented lines under it.
_CAUSE = re.compile(
    r"^(?:Graph Break Reason: )?(\S.*)\n(?:  Higher Order Operator: .*\n)?"
    r"  Explanation: (.*)",
    re.MULTILINE,
)
_SKIPS = ("Skipping the function", "Skipping the frame", "results in a skip")


class LoggedBreak(NamedTuple):
    trace: str  # the user's frames, as in a traceback
    reason: str
    operator: str | None  # the higher-order operator that it is inside, such as `checkpoint`
    skips_frame: bool  # whether the whole function then runs eagerly


def _read_break(text: str) -> LoggedBreak:
    trace = "".join(re.split("User code traceback:|following user code:", text)[1:2])
    if not trace and (place := _PLACE.search(text)):  # a repeated break has no traceback
        trace = 'File "{}", line {}'.format(*place.groups())
    cause = _CAUSE.search(text)
    reason = "{}: {}".format(*cause.groups()) if cause else text.partition("Reason: ")[2] or text
    operator = re.search(r"Higher Order Operator: (\S+)", text)
    skips = any(words in text for words in _SKIPS)
    return LoggedBreak(trace, reason.partition("\n")[0], operator[1] if operator else None, skips)


@contextmanager
def logged_breaks() -> Iterator[list[LoggedBreak]]:
    """A list that fills with the breaks of what is compiled meanwhile."""
    import torch._dynamo  # noqa: F401  (which sets up its loggers)
    from torch._logging._internal import getArtifactLogger

    found: list[LoggedBreak] = []

    with ExitStack() as stack:
        for name in _LOGGING_MODULES:
            logger = getArtifactLogger(f"torch._dynamo.{name}", "graph_breaks")
            is_shown = logger.isEnabledFor(logging.DEBUG)

            def keep(record: logging.LogRecord, is_shown: bool = is_shown) -> bool:
                error = record.exc_info[1] if record.exc_info else None
                found.append(_read_break(f"{error or ''}\n{record.getMessage()}"))
                return is_shown

            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeFilter, keep)
            logger.setLevel(logging.DEBUG)
            logger.addFilter(keep)
        yield found
