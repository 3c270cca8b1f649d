"""Random programs that mix the fused patterns with views, in-place writes and second readers.

In a template, a letter in braces stands for an earlier value of that kind.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from support import DEVICE, index, rand, weight

NODES, EDGES, WIDTH = 5, 11, 8
SIZES = {"NODES": NODES, "EDGES": EDGES, "WIDTH": WIDTH}
WRITE = "w"  # the kind of a line that makes no new value


class Grammar(NamedTuple):
    source: str  # around {lines}; {results} are the values that it should expose
    names: dict[str, list[str]]  # what there is of each kind at the start
    templates: dict[str, list[str]]
    odds: str  # of each kind of line
    arguments: Callable[[bool], list[torch.Tensor]]  # whether they need gradients


# Tensors on the nodes {n} and on the edges {e}, and indices {i}.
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
    "F.relu(F.linear({e}, w1, b))",
    "(lambda v: v * torch.sigmoid(v))({e} @ w1)",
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
    "torch.zeros_like({n}).index_reduce(0, {i}, {e}, 'mean', include_self=False)",
    "torch.zeros_like({n}).index_put(({i},), {e}, accumulate=True)",
    "{n} + {n}",
    "{n}[:]",
]
NETWORK_WRITES = [
    "{e}.add_({e}.cos())",
    "{e} += F.linear({e}.sin(), w1)",
    "F.silu({e}, inplace=True)",
    "{e}[:2] = 0.5",
    "{e}.view(-1)[::3].mul_(2)",
    "{n}.mul_(0.5)",
    "{n}.index_add_(0, {i}, {e})",
    "{i}.copy_({i}.flip(0))",
]
NETWORK = Grammar(
    """
def program(x, e, senders, receivers, w1, w2, w3, b, noise):
    {lines}
    return {results}
""",
    {"n": ["x"], "e": ["e"], "i": ["senders", "receivers"]},
    {"e": NEW_EDGES, "n": NEW_NODES, WRITE: NETWORK_WRITES},
    "eeeeennw",
    lambda grad: [
        *(rand(rows, WIDTH, grad=grad) for rows in (NODES, EDGES)),
        *(index(NODES, EDGES) for _ in range(2)),
        *(weight(WIDTH, k * WIDTH, grad=grad) for k in (1, 2, 3)),
        rand(WIDTH, grad=grad),
        rand(EDGES, WIDTH, grad=False),
    ],
)

# The same with many layers, for where TF32 is allowed.
NEW_LAYERS = [
    "F.linear({e}, w1, b).tanh()",
    "F.linear(F.softplus(F.linear(torch.cat([{e}, {n}[{i}]], -1), w2)), w1, b)",
    "{e} + F.layer_norm(F.linear({e}, w1), (WIDTH,), b, b, 0.1)",
    "F.linear({e}, w1).sigmoid() * F.elu({e} @ w1)",
    "{e} * F.linear({e}.sin(), w1[:1], b[:1]).sigmoid()",
    "F.linear({e}[:, :3], w1[:, :3]).relu_() @ w1",
    "{e} * {e}.mean(-1, keepdim=True).cos() + {n}[{i}]",
]
LAYERS = NETWORK._replace(templates=NETWORK.templates | {"e": NEW_EDGES + 5 * NEW_LAYERS})

# Two heads of four features on the nodes {n} and on the edges {e}; a number for each head on the
# nodes {t} and on the edges {s}; indices {i}. `a` has three features an edge, and `at` is offsets.
NEW_MESSAGES = [
    *["{n}[{i}]", "{n}.index_select(0, r)"],
    "F.embedding({i}, {n}.flatten(1)).view(-1, 2, 4) * {e}",
    "{n}.repeat_interleave(at.diff(), 0, output_size=EDGES) - {e}",
    "{n}[{i}] + F.linear(a, thin, b).view(-1, 2, 4)",
    "{e} - (a @ thin.T).unflatten(1, (2, 4))",
    "F.linear(torch.cat([{n}.flatten(1)[{i}], a], 1), torch.cat([w, thin], 1), b).view(-1, 2, 4)",
    "F.linear({e}.flatten(1), w).view(-1, 2, 4)",
    "torch.stack([F.linear(torch.cat([{n}[r], {n}[{i}]], 2)[:, k], w[k::2]) for k in (0, 1)], 1)",
    "torch.mul(*F.linear({n}[{i}], w[:, :4], b).tanh().chunk(2, -1))",
    "torch.mul(*F.linear({n}[{i}], w[:, 4:], b).chunk(2, -1)).sin()",
    "torch.sub(*{n}[torch.stack([{i}, r])].unbind())",
    *["{e} * {s}[..., None]", "softmax({s}, r).unsqueeze(-1) * ({e} + {n}[{i}])"] * 2,
    "{e} * softmax({e}, {i})",
    "{e} - reduce({e}, r, 'mean')[r]",
    "{e} * {n}[{i}].sigmoid()",
    "F.leaky_relu({e} + {n}[r], 0.2)",
    "{e}.relu() * b.view(2, 4)",
    "F.normalize({e} + b[:4], dim=-1, eps=0.1)",
    "F.layer_norm({e}, (4,), b[4:], eps=0.1)",
    "torch.where(a[:, :1, None] > 0, {e}, {n}[{i}])",
    "{e}.mean(1, keepdim=True).expand(-1, 2, -1)",
    "{e}.transpose(1, 2).reshape(-1, 2, 4)",
    "{e}.sin().mul_(2)",
    "{e}.detach()",
]
NEW_SCORES_OF_EDGES = [
    "({e} * {n}[{i}]).sum(-1) / 4",
    "({n}[r] * ({n}[{i}] + F.linear(a, thin).view(-1, 2, 4))).sum(-1).tanh()",
    "torch.einsum('ehc,hc->eh', {e}, b.view(2, 4))",
    "F.leaky_relu({t}[{i}] + {t}[r])",
    "{e}.amax(-1) * a[:, :2]",
    "softmax({s}, {i})",
    "{s} / (1 + reduce({s}.abs(), r, 'sum'))[r]",
]
NEW_REDUCTIONS = [
    *(f"reduce({{e}}, r, '{how}')" for how in ("sum", "mean", "amax", "amin")),
    "reduce({e} * softmax({s}, r)[..., None], r, 'sum')",
    "(lambda m: reduce(m * m, r, 'mean') - reduce(m, r, 'amax') * reduce(m, r, 'mean'))({e})",
    "{n}.index_add(0, {i}, {e} * {s}[..., None])",
    "torch.empty_like({n}).fill_(-1).index_reduce_(0, {i}, {e}, 'amax')",
    "torch.segment_reduce({e}, 'mean', offsets=at, initial=0)",
    "torch.segment_reduce({e}, 'sum', offsets=at.clamp(2, 9))",
    "F.embedding_bag({i}, {n}.flatten(1), at[:-1], None, 2, False, 'sum', False, {s}[:, 0])"
    ".view(-1, 2, 4)",
    "{n} * {t}[..., None].tanh()",
]
NEW_TOTALS = ["reduce({s}, {i}, 'sum')", "reduce({e}.sum(-1), r, 'amax')", "{n}.mean(-1)"]
MESSAGE_WRITES = [
    "{e}.mul_(0.5)",
    "{e}[:, 0] = 0.5",
    "{s}.add_(1)",
    "{n}.mul_(0.5)",
    "{n}.index_add_(0, r, {e})",
    "{i}.copy_({i}.flip(0))",
    "at.copy_(EDGES - at.flip(0))",
]
MESSAGES = Grammar(
    """
def reduce(rows, index, how):
    spread = index.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
    zeros = rows.new_zeros(NODES, *rows.shape[1:])
    return zeros.scatter_reduce_(0, spread, rows, how, include_self=False)

def softmax(scores, index):
    weights = (scores - reduce(scores.detach(), index, "amax")[index]).exp()
    return weights / reduce(weights, index, "sum")[index]

def program(x, t, a, senders, r, at, w, thin, b):
    e, s = x[senders], t[r]
    {lines}
    return {results}
""",
    {"n": ["x"], "t": ["t"], "e": ["e"], "s": ["s"], "i": ["r", "senders"]},
    {
        "n": NEW_REDUCTIONS,
        "t": NEW_TOTALS,
        "e": NEW_MESSAGES,
        "s": NEW_SCORES_OF_EDGES,
        WRITE: MESSAGE_WRITES,
    },
    "nnnneeeeeessstw",
    lambda grad: [
        *(rand(*shape, grad=grad) for shape in [(NODES, 2, 4), (NODES, 2), (EDGES, 3)]),
        *(index(NODES, EDGES) for _ in range(2)),
        torch.tensor([0, 3, 3, 4, 9, EDGES], device=DEVICE),
        *(weight(WIDTH, depth, grad=grad) for depth in (WIDTH, 3)),
        rand(WIDTH, grad=grad),
    ],
)

# For each boundary k: three fields on its faces {f}, and one {g}. u and out are on all faces.
NEW_FIELDS = [
    "u[:, i]",
    "u.index_select(1, i).sin() * {g}",
    "out[:, i].cos()",
    "({f} * {g} + {f}).tanh()",
    "({f}.sin() * 2 + 1).cos() / 3",
    "torch.where({f} > {g}, {f}, w[0])",
    "torch.stack([{g} * {g}, {g}.sin(), {f}[1] + {g}]) * w[1]",
    "(lambda p: torch.stack([p * {g}, p + {f}[0], p.cos()]))({f}[2].sin()) + {f}",
    "torch.stack({f}.unbind(0)[::-1])",
    "torch.stack([{g}, {g}.cos(), {g}], 1).transpose(0, 1).sin()",
    "{f} @ w",
    "torch.einsum('afn,ab->bfn', {f}, w[:3, :3])",
    "{f}.softmax(-1)",
    "{f} - {f}.mean(1, keepdim=True)",
    "{f}.flip(1)",
    "{f} * (1 + k / 4)",
    "{f}.cos() if k % 2 else {f}",
    "{g}.expand(3, -1, -1)",
    "{f}.detach()",
    "{f}.clone()",
]
NEW_FIELD = [
    "{f}[0]",
    "{f}.sum(0) / 3",
    "({f}[1] * {g}).sin()",
    "({g}.square() + 1).rsqrt() * {g}",
    "u[2][i]",
    "{g} @ w",
    "{g} / (1 + {g}.abs().sum())",
    "{g}.T.T",
]
SOLVER_WRITES = [
    *["out = out.index_copy(1, i, {f})", "out = out.index_add(1, i, {f})"] * 2,
    "out = out.index_add(1, i, {f}, alpha=1 - k)",
    "out.index_copy_(1, i, {f})",
    "out.index_add_(1, i, {f})",
    "out[:, i] = {f}",
    "out[0, i] += {g}",
    "{f}.mul_(0.5)",
    "{f}[0] = {g}.sin()",
    "{g} += 1",
    "u.mul_(0.9)",
    "u = u + {f}.mean() / 9",
    "i.copy_(i.flip(0))",
]
SOLVER = Grammar(
    """
def program(u, w, *boundaries):
    u, out, kept = u * 1.5, u.cos(), []
    for k, (i, g) in enumerate(zip(boundaries[::2], boundaries[1::2])):
        f = u[:, i]
        {lines}
        kept.append(({results}))
    return out, kept
""",
    {"f": ["f"], "g": ["g"]},
    {"f": NEW_FIELDS, "g": NEW_FIELD, WRITE: SOLVER_WRITES},
    "ffffggww",
    lambda grad: [
        rand(3, EDGES, 4, grad=grad),
        weight(4, 4, grad=grad),
        *(
            each
            for faces in (4, 1, 3)  # as long as other axes
            for each in (torch.randperm(EDGES)[:faces].to(DEVICE), rand(faces, 4, grad=False))
        ),
    ],
)

# Tokens {t} [2, NODES, WIDTH], heads {h} [2, 2, NODES, 4] and scores {s} [2, 2, NODES, NODES].
# A mask {m} lets so few keys through that its plan is sparse.
NEW_TOKENS = [
    "F.linear({t}, w1, b)",
    "F.linear({t}, w2, b)",
    "{t} @ w2 + b",
    "F.silu(torch.addmm(b, {t}.reshape(-1, WIDTH), w2).view(2, NODES, WIDTH))",
    "F.gelu(F.linear({t}, w1, b), approximate='tanh') @ w2",
    "F.layer_norm({t} + {t}, (WIDTH,), b, b)",
    "F.rms_norm({t}, (WIDTH,), b)",
    "{h}.transpose(1, 2).reshape(2, NODES, WIDTH)",
    "({s}.softmax(-1) @ {h}).transpose(1, 2).contiguous().view(2, NODES, WIDTH)",
    "{t}.transpose(0, 1).contiguous().transpose(0, 1)",
    "F.scaled_dot_product_attention({t}, {t}, {t}, {m})",
    "F.scaled_dot_product_attention(*[{t}[:, None]] * 3, torch.where({m}, 0, -torch.inf))[:, 0]",
    "({t} @ {t}.mT / 4).masked_fill_(~{m}, -torch.inf).softmax(-1) @ {t}",
    "({t} / 4 @ {t}.mT + {m}.float().log()).softmax(-1).nan_to_num() @ {t}",
]
NEW_HEADS = [
    "F.linear({t}, w1, b).view(2, NODES, 2, 4).transpose(1, 2)",
    "({t} @ w2).unflatten(-1, (2, 4)).permute(0, 2, 1, 3)",
    "({h} @ {h}.mT / 2 + mask).softmax(-1) @ {h}",
    "{s}.softmax(-1) @ {h}",
    "{s}.softmax(-2) @ {h}",
    "{s}.double().softmax(-1).float() @ {h}",
    "{s}.mT @ {h} * 0.2",
    "torch.einsum('bhqk,bhkd->bhqd', {s}.tanh(), {h})",
    "F.scaled_dot_product_attention({h}, {h}, {h}, (mask.mT > -1).expand(2, 2, NODES, NODES))",
    "{h} * 0.5",
    "{h}.transpose(0, 1)",
    "{h}[:1].expand(2, -1, -1, -1)",
]
NEW_SCORES = [
    "{h} @ {h}.transpose(-1, -2)",
    "({h} * 0.5) @ {h}.permute(0, 1, 3, 2).contiguous()",
    "torch.einsum('bhqd,bhkd->bhqk', {h}, {h}) / 2",
    "{s} + mask",
    "{s} * -0.5",
    "{s} / 3",
    "{s}.masked_fill(mask > 1, -9.0)",
    "{s}.mT",
]
TRANSFORMER_WRITES = [
    "{s} += mask",
    "{s}.mul_(0.5)",
    "{h}[0] = 0.5",
    "{t}.add_(b)",
    "F.relu({t}, inplace=True)",
    "mask.neg_()",
    "{m}.copy_({m}.flip(0))",
    "{m}[1:] = True",
]
TRANSFORMER = Grammar(
    """
def program(t, w1, w2, b, mask, near):
    nearer = near & near[0]
    h = (t * 1.5).view(2, NODES, 2, 4).transpose(1, 2)
    s = h @ h.mT
    {lines}
    return {results}
""",
    {"t": ["t"], "h": ["h"], "s": ["s"], "m": ["nearer", "near"]},
    {"t": NEW_TOKENS, "h": NEW_HEADS, "s": NEW_SCORES, WRITE: TRANSFORMER_WRITES},
    "tthhhssw",
    lambda grad: [
        rand(2, NODES, WIDTH, grad=grad),
        *(weight(WIDTH, WIDTH, grad=grad) for _ in range(2)),
        rand(WIDTH, grad=grad),
        rand(2, 1, 1, NODES, grad=False),
        torch.arange(NODES, device=DEVICE) <= torch.arange(NODES, device=DEVICE)[:, None] % 3,
    ],
)

# A time stepper: states {s} that the caller keeps and the step overwrites, and values {v} of their
# shape. `i` repeats rows, and `p` is a permutation of them.
NEW_VALUES = [
    "{s}.clone()",
    "{s} * 1",
    "{s} * 2 + {v}",
    "{s}.flip(0) - {v}",
    "{s}[p]",
    "{s}.roll(1, 1) / 2",
    "{s}.index_add(0, i, {v})",
    "{v}.index_add(0, i, {s})",
    "{s}.index_copy(0, p, {s})",
    "{s}.slice_scatter({v}[:2], 0, 1, 3)",
    "{s}.sum(0).expand(NODES, -1) / 8",
    "{v} @ {s}.T @ {s} / 64",
    "{s}[:, :]",
]
STEPS = [
    "{s}.index_add_(0, i, {v} / 2)",
    "{s}.index_add_(0, p, {s}.clone())",
    "{s}.index_copy_(0, p, {v}.clone())",
    "{s}[p[:2]] = {v}[:2] + 1",
    "{s}.scatter_add_(0, i[:, None].expand(-1, WIDTH), {v}.clone())",
    "{s}.add_({s}.flip(0))",
    "{s}.add_({v}.clone())",
    "{s}.mul_(0.5).add_(1)",
    "{s}.zero_()",
    "{s}.copy_({v})",
    "{s}.copy_({s})",
    "{s}[:, :] = {s}[:, :]",
    "{s}[1:] = {s}[:-1].clone()",
    "{s}[1:-1] += {s}[2:] - {s}[:-2]",
    "{s}[0] = {s}[-2]",
    "{s}[1, 2:4] = {v}[0, :2]",
    "{s}[:3][i[:1] % 3] = {v}[4:]",
    "{s}.view(-1)[p] = {v}[:, 0].clone()",
    "{s}.diagonal().add_({v}[:, 1].clone())",
    "{v}.index_add_(0, i, {s}.clone()) if {v}.stride(0) else None",
    "torch._foreach_add_([{s}], [{v}.clone()])",
    "torch.ops.grammars.advance({s}, {s}.clone())",
    "torch.ops.grammars.advance({s}[1:], {v}[:-1].clone())",
]
STEPPER = Grammar(
    """
def program(a, b, c, v, i, p):
    {lines}
    return {results}
""",
    {"v": ["v"], "s": ["a", "b", "c"]},
    {"v": NEW_VALUES, WRITE: STEPS},
    "vvwww",
    lambda grad: [
        *(rand(NODES, WIDTH, grad=False) for _ in range(4)),
        index(NODES, NODES),
        torch.randperm(NODES).to(DEVICE),
    ],
)


@torch.library.custom_op("grammars::advance", mutates_args=["state"])
def advance(state: torch.Tensor, old: torch.Tensor) -> None:
    state.add_(1)
    state.add_(old.flip(0))


@st.composite
def programs(draw, grammar):
    return draw_program(grammar, lambda choices: draw(st.sampled_from(choices)))


def draw_program(grammar, choose, most_lines=12):
    names = {kind: list(known) for kind, known in grammar.names.items()}
    kinds = [kind for kind in grammar.templates if kind != WRITE]

    def fill(template):
        while (at := template.find("{")) >= 0:
            # Mostly the newest value, so that chains form; otherwise any, as a second reader.
            known = names[template[at + 1]]
            name = choose([known[-1]] * len(known) + known)
            template = template[:at] + name + template[at + 3 :]
        return template

    # An argument that needs a gradient cannot be written to, and its copy can.
    lines = [f"{names[kind][0]} = {names[kind][0]} * 1.5" for kind in kinds] * choose([False, True])
    for step in range(choose(range(3, most_lines + 1))):
        kind = choose(grammar.odds)
        line = fill(choose(grammar.templates[kind]))
        if kind != WRITE:
            names[kind].append(f"{kind}{step}")
            line = f"{kind}{step} = {line}"
        lines.append(choose([""] * 11 + ["with torch.no_grad(): "]) + line)
    others = [choose([n for k in names for n in names[k]]) for _ in range(choose(range(3)))]
    results = ", ".join([*(names[kind][-1] for kind in kinds[:2]), *others])
    start = grammar.source.index("{lines}")
    indent = grammar.source[grammar.source.rindex("\n", 0, start) : start]
    return grammar.source.format(lines=indent.join(lines), results=results)
