"""Seeded programs that mix the fused patterns with views, in-place writes and second readers.

MESHFUSE_PROGRAMS=5000 runs that many, with a fresh seed.
"""

import os

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, note, settings
from hypothesis import strategies as st
from support import Traced, evaluate, index, rand, weight
from torch.utils.checkpoint import checkpoint

NODES, EDGES, WIDTH = 5, 11, 8
# {n} and {e} stand for a tensor on the nodes and on the edges, and {i} for an index.
NEW_EDGES = [
    "{n}[{i}]",
    "{n}.index_select(0, {i})",
    "F.linear(torch.cat([{e}, {n}[{i}], {n}[{i}]], -1), w3, b)",
    "F.linear(torch.cat([{e}, {e}], 1), w2)",
    "F.linear(F.silu(F.linear(torch.cat([{n}[{i}], {e}], -1), w2, b)), w1, b)",
    "F.linear({e}, w1, b)",
    "{e} @ w1 + {n}[{i}]",
    "F.linear({e}, w1) + b[None] + 0.5",
    "(lambda v: F.linear(v, w1) * F.linear(v, w2[:, :WIDTH]))({e})",
    "({e} / 4 @ {e}.T * 0.1).T.contiguous() @ {e}",
    "torch.einsum('ei,fi->fe', {e}, -{e}).mul_(0.05) @ {e}",
    "({e}.view(EDGES, 2, 4) @ {e}.view(EDGES, 4, 2) / 4).repeat(1, 1, 2).flatten(1)",
    "F.silu({e})",
    "F.gelu({e})",
    "F.layer_norm({e} + noise, (WIDTH,), b, b)",
    "F.layer_norm({e}, (WIDTH,)) * b",
    "(lambda v: v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 0.1))({e})",
    "(lambda d: d / (d * d).mean(1, True).add(0.1).sqrt())((lambda v: v - v.mean(1, True))({e}))",
    "{e} * b",
    "{e} + b",
    "{e} + {e}",
    "{e}.sin()",
    "{e}.view(-1).view(EDGES, WIDTH)",
    "{e}.T.T",
    "{e}.contiguous()",
    "{e}.clone()",
    "{e}.detach()",
    "F.dropout({e}, 0.3, False)",
    "checkpoint(lambda: F.silu({e} @ w1 + {n}[{i}]), use_reentrant=False)",
]
NEW_NODES = [
    "{e}.new_zeros(NODES, WIDTH).index_add_(0, {i}, {e})",
    "torch.zeros_like({n}).scatter_add(0, {i}[:, None].expand_as({e}), {e})",
    "{n}.index_add(0, {i}, {e})",
    "F.silu(F.linear(torch.cat([{n}, {n}], -1), w2, b))",
    "{n} + {n}",
    "{n}[:]",
]
WRITES = [
    "{e}.add_({e}.cos())",
    "{e} += F.linear({e}.sin(), w1)",
    "F.silu({e}, inplace=True)",
    "{e}[:2] = 0.5",
    "{e}.view(-1)[::3].mul_(2)",
    "{n}.mul_(0.5)",
    "{n}.index_add_(0, {i}, {e})",
    "{i}.copy_({i}.flip(0))",
]


@st.composite
def programs(draw):
    names = {"n": ["x"], "e": ["e"], "i": ["senders", "receivers"]}

    def fill(template):
        while (at := template.find("{")) >= 0:
            # Mostly the newest value, so that chains form; otherwise any, as a second reader.
            known = names[template[at + 1]]
            name = draw(st.sampled_from([known[-1]] * len(known) + known))
            template = template[:at] + name + template[at + 3 :]
        return template

    lines = ["x, e = x * 1.5, e * 1.5"] * draw(st.booleans())
    for step in range(draw(st.integers(3, 12))):
        kind = draw(st.sampled_from("eeeeennw"))
        line = fill(draw(st.sampled_from({"e": NEW_EDGES, "n": NEW_NODES, "w": WRITES}[kind])))
        if kind != "w":
            names[kind].append(f"{kind}{step}")
            line = f"{kind}{step} = {line}"
        lines.append(draw(st.sampled_from([""] * 11 + ["with torch.no_grad(): "])) + line)
    others = draw(st.lists(st.sampled_from(names["n"] + names["e"]), max_size=2))
    lines.append(f"return {', '.join([names['n'][-1], names['e'][-1], *others])}")
    header = "def program(x, e, senders, receivers, w1, w2, w3, b, noise):"
    return "\n    ".join([header, *lines])


@settings(
    max_examples=int(os.environ.get("MESHFUSE_PROGRAMS", "150")),
    derandomize="MESHFUSE_PROGRAMS" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs(), st.booleans())
def test_a_random_program_matches_eager(source, training):
    note(source)
    torch.manual_seed(0)
    torch.compiler.reset()
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
    scope |= {"NODES": NODES, "EDGES": EDGES, "WIDTH": WIDTH}
    exec(source, scope)
    arguments = [rand(rows, WIDTH, grad=training) for rows in (NODES, EDGES)]
    arguments += [index(NODES, EDGES), index(NODES, EDGES)]
    arguments += [weight(WIDTH, k * WIDTH, grad=training) for k in (1, 2, 3)]
    arguments += [rand(WIDTH, grad=training), rand(EDGES, WIDTH, grad=False)]

    def run(backend=None):
        wrap = backend and (lambda fn: torch.compile(fn, backend=backend))
        return evaluate(scope["program"], arguments, wrap)

    def agree(ours, eager):
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
        assert [t.requires_grad for t in ours[0]] == [t.requires_grad for t in eager[0]]

    try:
        eager = run()
    except RuntimeError:  # such as a write to a tensor that backward needs
        assume(False)
    try:
        agree(run(Traced()), eager)
    except (AssertionError, RuntimeError):
        # The fault is ours unless PyTorch, with none of our rules, has it too.
        torch.compiler.reset()
        try:
            agree(run(Traced(rules=False)), eager)
        except (AssertionError, RuntimeError):
            assume(False)
        raise
