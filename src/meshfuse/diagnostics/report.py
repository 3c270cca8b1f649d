"""The report of a compilation, as data, as a table and as a page."""

import html
import os
from collections import Counter
from pathlib import Path

from meshfuse.compiler.log import HEADINGS, as_text, short_path, summary, table_rows
from meshfuse.diagnostics.picture import picture
from meshfuse.files import write_atomically
from meshfuse.graph.decisions import Decision, Record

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
<table>
<tr>{headings}</tr>
{rows}
</table>
<h2>Before</h2>
<p>A row is a line of the program, with the number of calls that it made. A dot is a kind of call,
orange if it is meshfuse's: point at it for its name. Arcs lead to the lines that read a result, and
are dashed if they lead back up.</p>
{before}
<h2>After</h2>
{after}
</html>
"""


class Report:
    """What each rule did to a program, over all of its graphs. Made by `meshfuse.explain`."""

    def __init__(self, record: Record) -> None:
        self._record = record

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

    def __str__(self) -> str:
        return as_text(self._record)

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained HTML page."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ValueError(
                f"a report is saved as HTML, so the name must end in .html: {str(path)!r}"
            )
        rows = "\n".join(
            f'<tr class="{row[1]}">{"".join(f"<td>{html.escape(cell)}</td>" for cell in row)}</tr>'
            for row in table_rows(self._record)
        )
        headings = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
        pictures = {
            name: picture(getattr(self._record, name), short_path) for name in ("before", "after")
        }
        page = _PAGE.format(summary=summary(self._record), headings=headings, rows=rows, **pictures)
        write_atomically(path, page)
