"""The record of a compilation as text, for the logger and for `meshfuse.Report`."""

import logging
import os
from collections import Counter

from meshfuse.graph.decisions import Record
from meshfuse.tables import text_table

logger = logging.getLogger("meshfuse")

HEADINGS = ("Rule", "Outcome", "Count", "Line", "Detail")


def short_path(line: str) -> str:
    """Relative to the working folder or to the installed packages, where it is inside either."""
    _, installed, inside = line.rpartition(f"site-packages{os.sep}")
    return inside if installed else line.removeprefix(os.getcwd() + os.sep)


def table_rows(record: Record) -> list[tuple[str, ...]]:
    """A row under `HEADINGS` for each set of equal decisions."""
    outcomes = {"applied": record.applied + record.noted, "declined": record.declined}
    return [
        (rule, outcome, str(count), short_path(line), reason)
        for outcome, decisions in outcomes.items()
        for (rule, line, reason), count in Counter(decisions).items()
    ]


def summary(record: Record) -> str:
    calls = f"{len(record.before)} calls before the rules, {len(record.after)} after"
    if record.graphs <= 1:
        return f"{calls}."
    return (
        f"{calls}, in {record.graphs} graphs.\n"
        "Code between graphs runs uncompiled: TORCH_LOGS=graph_breaks says where and why."
    )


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
