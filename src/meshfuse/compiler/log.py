"""The record of a compilation as text, for the logger and for `meshfuse.Report`."""

import logging
import os
import re
from collections import Counter, defaultdict

from meshfuse.graph.decisions import Decision, Record
from meshfuse.tables import text_table

logger = logging.getLogger("meshfuse")

HEADINGS = ("Rule", "Outcome", "Count", "Line", "Detail")
_FIGURE = re.compile(r"(?<![\w:])\d[\d.,]*")  # not that of float64, or of a line


def short_path(line: str) -> str:
    """Relative to the working folder or to the installed packages, where it is inside either."""
    _, installed, inside = line.rpartition(f"site-packages{os.sep}")
    return inside if installed else line.removeprefix(os.getcwd() + os.sep)


def _cause_row(decisions: list[Decision]) -> tuple[str, ...]:
    rules = ", ".join(dict.fromkeys(each.rule for each in decisions))
    first, *others = dict.fromkeys(each.line for each in decisions)
    lines = short_path(first) + (f" and {len(others)} more" if others else "")
    return rules, "declined", str(len(decisions)), lines, decisions[0].reason


def table_rows(record: Record) -> list[tuple[str, ...]]:
    """A row under `HEADINGS` for each set of equal edits, and for each cause of declining.

    Reasons that differ only in their figures are one cause. Its row has those of the first.
    """
    edits = Counter(record.applied + record.noted).items()
    causes = defaultdict(list)
    for decision in record.declined:
        causes[_FIGURE.sub("", decision.reason)].append(decision)
    rows = [(rule, "applied", str(n), short_path(line), what) for (rule, line, what), n in edits]
    return [*rows, *map(_cause_row, causes.values())]


def summary(record: Record) -> str:
    calls = f"{len(record.before)} calls before the rules, {len(record.after)} after"
    return f"{calls}." if record.graphs <= 1 else f"{calls}, in {record.graphs} graphs."


def as_text(record: Record) -> str:
    if not (rows := table_rows(record)):
        return f"No rule found anything to do. {summary(record)}"
    return f"{text_table(HEADINGS, rows)}\n{summary(record)}"


def log_before_autograd(record: Record) -> None:
    if logger.isEnabledFor(logging.INFO):
        logger.info("compiled a graph\n%s", as_text(record))


def log_after_autograd(record: Record, kind: str) -> None:
    if record.noted and logger.isEnabledFor(logging.INFO):
        logger.info("edited its %s graph\n%s", kind, text_table(HEADINGS, table_rows(record)))
