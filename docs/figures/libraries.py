"""The table of other people's models: what was found for each, beside its results if it has any."""

from typing import NamedTuple

from figures.markdown import TIMES, flagged, grid, number
from figures.results import Entry, Results


class Tried(NamedTuple):
    library: str
    model: str  # and its case in the suite `libraries`, if it has one
    fused: str
    change: str = "Nothing"


_STEPS = "Every message-passing step"
_ATTENTION = "Attention, with no wide tensor on the edges"
_LOOPS = "Nothing; with `fullgraph=True`, layers share their self-loops"
_RECIPE = "[The trainer's setting](#anemoi)"
_BLOCKS = "Feed-forward blocks, sibling linears, norms"
_NEMO, _ANEMOI, _GEOMETRIC = "PhysicsNeMo 2.3", "anemoi 0.19", "PyTorch Geometric 2.8"
_OPERATOR, _TRANSFORMERS = "neuraloperator 2.0", "transformers 5.27"

TRIED = [
    Tried(_NEMO, "MeshGraphNet", _STEPS),
    Tried(_NEMO, "GraphCastNet", _STEPS),
    Tried(_ANEMOI, "GNNProcessor", _STEPS, _RECIPE),
    Tried(_ANEMOI, "GNN mappers", "The step, for each chunk of edges", _RECIPE),
    Tried(_ANEMOI, "GraphTransformerProcessor", f"{_ATTENTION}; MLPs, norms", _RECIPE),
    Tried(_ANEMOI, "GraphTransformer mappers", "The same, but not the embeddings", _RECIPE),
    Tried("neural-lam 0.7", "InteractionNet", "The whole step", "[Two annotations](#neural-lam)"),
    Tried(
        "neural-lam 0.7", "PropagationNet", "The step, but not the senders' residual", "The same"
    ),
    Tried(_GEOMETRIC, "MessagePassing", "The whole step, with an edge MLP"),
    Tried(
        _GEOMETRIC, "EdgeConv", "The MLP with its gathers' gradients, and the norm with the maximum"
    ),
    Tried(_GEOMETRIC, "GINEConv", "The message with its sum; the MLP and the norm"),
    Tried(_GEOMETRIC, "GCNConv", "The message with its sum", _LOOPS),
    Tried(_GEOMETRIC, "GATConv", _ATTENTION, _LOOPS),
    Tried(_GEOMETRIC, "GATv2Conv", _ATTENTION, _LOOPS),
    Tried(_GEOMETRIC, "TransformerConv", _ATTENTION),
    Tried(_GEOMETRIC, "GENConv", "The message with its softmax and sum"),
    Tried(_GEOMETRIC, "PNAConv", "The message with its reductions"),
    Tried(_GEOMETRIC, "ResGatedGraphConv", "The message with its sum"),
    Tried(
        _OPERATOR,
        "GNOBlock",
        "The kernel's MLP; its product with the sum",
        "[One function](#neuraloperator)",
    ),
    Tried(_OPERATOR, "FNO", "Nothing: it is FFTs and convolutions"),
    Tried(
        "Transolver",
        "Physics attention, irregular mesh",
        "Slicing and deslicing, without their copies; not the softmax",
    ),
    Tried(_TRANSFORMERS, "Marian", _BLOCKS),
    Tried(_TRANSFORMERS, "BERT", _BLOCKS),
    Tried(_TRANSFORMERS, "T5", _BLOCKS),
    Tried(_TRANSFORMERS, "GPT-2", "Norms, and the last product"),
    Tried(_TRANSFORMERS, "WeatherNext 2", "[Attention, norms and edge updates](weathernext2.md)"),
]
# Models that another suite times, by `meshfuse.compare`.
_ELSEWHERE = {"WeatherNext 2": ("masks", "WeatherNext 2, 1°, 8 layers, bfloat16, training")}

_FIGURES = {
    "Stock ms": number("milliseconds.stock", ".1f"),
    "meshfuse ms": number("milliseconds.ours", ".1f"),
    "Speed": number("speedup", ".2f", unit=TIMES),
    "Stock GiB": number("extra_bytes.stock", ".1f", 2**-30),
    "meshfuse GiB": number("extra_bytes.ours", ".1f", 2**-30),
}


def _as_library(entry: Entry) -> Entry:
    sides = {"stock": entry["stock"], "ours": entry["meshfuse"]}
    names = {"milliseconds": "milliseconds", "extra_bytes": "peak_bytes"}
    return entry | {
        name: {side: figures[theirs] for side, figures in sides.items()}
        for name, theirs in names.items()
    }


def libraries(results: Results) -> str:
    entries = {case: entry for (suite, case), entry in results.items() if suite == "libraries"}
    if unlisted := entries.keys() - {each.model for each in TRIED}:
        raise ValueError(f"add a line to TRIED in {__file__} for {', '.join(sorted(unlisted))}")
    entries |= {name: _as_library(results[at]) for name, at in _ELSEWHERE.items() if at in results}
    rows = []
    for each in TRIED:
        entry = entries.get(each.model, {})
        figures = {heading: cell(entry) for heading, cell in _FIGURES.items()}
        figures["Speed"] = flagged(figures["Speed"], entry) or "not timed"
        rows.append([*each, *figures.values()])
    headings = ["Library", "Model", "What is fused", "What to change", *_FIGURES]
    return grid(headings, rows, [*entries.values()], words=len(Tried._fields))
