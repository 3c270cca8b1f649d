"""A graph as a picture: a row for each source line, and in it a dot for each kind of call.

A line that runs many times, in a loop or a function, is drawn once with a count, so the picture
grows with the program's text and not with its graph. Arcs join a line to those that read from it.
"""

import html
import linecache
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from meshfuse.graph.decisions import Sketch

_ROW, _DOT, _ARCS = 22, 12, 90  # pixels: a row's height, a dot's place, and the room for the arcs
_MAX_DOTS = 14
_MAX_TEXT = 110


def _source_text(line: str) -> str:
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number)).strip()[:_MAX_TEXT] if number.isdigit() else ""


def _arc(source: int, reader: int) -> str:
    start, end = ((row + 0.5) * _ROW for row in (source, reader))
    bulge = _ARCS - min(_ARCS, 14 * math.sqrt(abs(reader - source)))
    kind = "on" if reader > source else "back"
    curve = f"M{_ARCS} {start}C{bulge:.0f} {start} {bulge:.0f} {end} {_ARCS} {end}"
    return f'<path class="{kind}" d="{curve}"/>'


def _dots(calls: Counter[tuple[str, bool]], row: int) -> str:
    shown = sorted(calls, key=lambda call: not call[1])[:_MAX_DOTS]
    return "".join(
        f'<circle class="{"ours" if is_ours else "plain"}" cx="{_ARCS + (at + 0.5) * _DOT}" '
        f'cy="{(row + 0.5) * _ROW}" r="4"><title>{html.escape(name)} &times; '
        f"{calls[name, is_ours]}</title></circle>"
        for at, (name, is_ours) in enumerate(shown)
    )


def picture(calls: Sequence[Sketch], shorten: Callable[[str], str]) -> str:
    """As HTML. A call with no source line gets a row by its name."""
    keys = [call.name if call.line == "unknown" else call.line for call in calls]
    rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
    contents: dict[str, Counter[tuple[str, bool]]] = defaultdict(Counter)
    arcs = set()
    for call, key in zip(calls, keys, strict=True):
        contents[key][call.name, call.is_ours] += 1
        arcs |= {(rows[keys[source]], rows[key]) for source in call.sources if keys[source] != key}
    drawing = [_arc(*arc) for arc in sorted(arcs)] + [
        _dots(contents[key], rows[key]) for key in rows
    ]
    width = _ARCS + _DOT * min(max(map(len, contents.values()), default=0), _MAX_DOTS)
    labels = "".join(
        f"<li><b>&times; {contents[key].total():,}</b> <i>{html.escape(shorten(key))}</i> "
        f"<code>{html.escape(_source_text(key))}</code></li>"
        for key in rows
    )
    svg = f'<svg width="{width}" height="{_ROW * len(rows)}">{"".join(drawing)}</svg>'
    return f'<div class="graph">{svg}<ol>{labels}</ol></div>'
