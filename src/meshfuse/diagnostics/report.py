"""The report of a compilation, as data, as a table and as a page."""

import html
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meshfuse.compiler.log import HEADINGS, as_text, short_path, summary, table_rows
from meshfuse.diagnostics.breaks import Break
from meshfuse.diagnostics.leftovers import Leftover, Opaque
from meshfuse.diagnostics.picture import picture
from meshfuse.files import write_atomically
from meshfuse.graph.decisions import Decision, Record
from meshfuse.tables import text_table

_LARGEST = 5  # of the tensors that were left, so many are printed

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>meshfuse report</title>
<style>
:root {{ color-scheme: light dark; font: 15px system-ui, sans-serif }}
body {{ margin: 2rem }}
table {{ border-collapse: collapse }}
th, td {{ border-bottom: 1px solid #8885; padding: .35rem .8rem; text-align: left }}
.declined {{ opacity: .7 }}
.graph {{ display: flex; overflow-x: auto }}
.graph svg {{ flex: none }}
.graph path {{ fill: none; stroke: #8886 }}
.graph .back {{ stroke-dasharray: 3 }}
.plain {{ fill: #888 }}
.ours {{ fill: #e8590c }}
ol {{ list-style: none; margin: 0; padding: 0; font-size: 13px; white-space: pre }}
li {{ height: 22px; line-height: 22px }}
li:hover {{ background: #8882 }}
li b {{ display: inline-block; width: 5em; text-align: right; margin-right: .6em }}
li i {{ font-style: normal; opacity: .65; margin-right: .6em }}
</style>
<h1>meshfuse report</h1>
<p>{summary}</p>
{tables}
<h2>Before</h2>
<p>A row is a line of the program, with the number of calls that it made. A dot is a kind of call,
orange if it is meshfuse's: point at it for its name. Arcs lead to the lines that read a result, and
are dashed if they lead back up.</p>
{before}
<h2>After</h2>
{after}
</html>
"""


class _Section(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def _size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


def _leftover_row(each: Leftover) -> tuple[str, ...]:
    tensor = f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}"
    calls = each.written_by, each.read_by
    return _size(each.bytes), str(each.count), tensor, short_path(each.line), *calls


def _as_html(section: _Section) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        start = '<tr class="declined">' if cells[1] == "declined" else "<tr>"
        return start + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "\n".join([row(section.headings, "th"), *(row(each, "td") for each in section.rows)])
    return f"<h2>{section.title}</h2>\n<table>\n{rows}\n</table>"


class Report:
    """What each rule did to a program, and what was left. Made by `meshfuse.explain`."""

    def __init__(
        self,
        record: Record,
        breaks: Sequence[Break] = (),
        left: Sequence[Leftover] = (),
        opaque: Sequence[Opaque] = (),
    ) -> None:
        self._record = record
        self.breaks, self.left, self.opaque = list(breaks), list(left), list(opaque)

    @property
    def applied(self) -> dict[str, int]:
        """How often each rule fired. A rule that never did is absent, as are the later passes."""
        return dict(Counter(decision.rule for decision in self._record.applied))

    @property
    def declined(self) -> list[Decision]:
        """The near misses, as named tuples of `rule`, `line` ("path:number") and `reason`."""
        return list(self._record.declined)

    @property
    def nodes_before(self) -> int:
        """The number of calls that were captured."""
        return len(self._record.before)

    @property
    def nodes_after(self) -> int:
        """The number of calls after the rules."""
        return len(self._record.after)

    def _sections(self) -> list[_Section]:
        """What follows the table of the rules."""
        breaks = [(short_path(b.line), b.uncompiled, b.reason) for b in self.breaks]
        opaque = [(each.name, str(each.count), short_path(each.line)) for each in self.opaque]
        total = _size(sum(each.bytes for each in self.left))
        sections = [
            _Section("Graph breaks", ("Line", "Uncompiled", "Reason"), breaks),
            _Section(
                f"What was left: the largest of the {total} that forward still writes to memory",
                ("Size", "Count", "Tensor", "Line", "Written by", "Read by"),
                [*map(_leftover_row, self.left[:_LARGEST])],
            ),
            _Section("Operators that no rule can see into", ("Name", "Count", "Line"), opaque),
        ]
        return [section for section in sections if section.rows]

    def _summary(self) -> str:
        """Empty unless breaks kept all code from the rules, which is not the same as no match."""
        if not self.breaks or table_rows(self._record):
            return ""
        if not self._record.graphs:
            return "Nothing was compiled, because of the graph breaks below."
        return (
            f"No rule applied, but no rule sees the uncompiled code below. {summary(self._record)}"
        )

    def __str__(self) -> str:
        sections = (f"{s.title}:\n{text_table(s.headings, s.rows)}" for s in self._sections())
        return "\n\n".join([self._summary() or as_text(self._record), *sections])

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained HTML page."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ValueError(
                f"a report is saved as HTML, so the name must end in .html: {str(path)!r}"
            )
        rules = _Section("Rules", HEADINGS, table_rows(self._record))
        tables = "\n".join(map(_as_html, (rules, *self._sections())))
        pictures = {
            name: picture(getattr(self._record, name), short_path) for name in ("before", "after")
        }
        opening = self._summary() or summary(self._record)
        page = _PAGE.format(summary=opening, tables=tables, **pictures)
        write_atomically(path, page)
