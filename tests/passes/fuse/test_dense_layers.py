"""The rule `dense_layers`: narrow linears and the work around them, as one program."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import triton
from support import (
    DEVICE,
    NODES,
    Traced,
    allowing_tf32,
    assert_same,
    check,
    compile_for_real,
    evaluate,
    graph,
    index,
    rand,
    weight,
    wide_on_edges,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse.kernels.graph import tiles
from meshfuse.rows.dense.stages import Tile, read_stage

EDGES = 150  # more than one tile, and no multiple of one
HALF = torch.float16


@pytest.fixture
def tf32():
    with allowing_tf32():
        yield


def mlp(*sizes, activation=nn.SiLU, norm=None):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    modules = nn.Sequential(*layers[:-1], *([norm(sizes[-1])] if norm else []))
    for vector in (p for p in modules.parameters() if p.ndim == 1):
        nn.init.normal_(vector, 0.5, 0.3)
    return modules


def total(rows, receivers, nodes=NODES):
    zeros = rows.new_zeros(*rows.shape[:-2], nodes, rows.shape[-1])
    return zeros.index_add(-2, receivers, rows)


class Block(nn.Module):
    def __init__(self, width, depth=2, **kind):
        super().__init__()
        self.edge, self.node = (
            mlp(k * width, *[width] * depth, **{"norm": nn.LayerNorm} | kind) for k in (3, 2)
        )

    def forward(self, x, e, senders, receivers):
        e = e + self.edge(torch.cat([e, x[..., senders, :], x[..., receivers, :]], -1))
        return x + self.node(torch.cat([x, total(e, receivers, x.shape[-2])], -1)), e


def fused(fn, arguments, rules=1, **settings):
    backend = check(fn, arguments, **settings)
    assert backend.applied.get("dense_layers") == rules, backend.report
    return backend


def half(*shapes):
    return [weight(*s, dtype=HALF) if len(s) == 2 else rand(*s, dtype=HALF) for s in shapes]


def rows(width, count=EDGES):
    return rand(count, width, dtype=HALF)


def stages(backend):
    return [read_stage(call.args[1]) for call in backend.calls("row_tiles")]


@pytest.mark.parametrize(
    ("width", "depth", "dtype"),
    [
        (32, 3, HALF),  # backward takes several layers in one stage
        (24, 2, torch.float32),  # a ragged block
        (96, 2, HALF),  # two blocks
        (128, 3, HALF),  # a stage for each layer
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (64, 3, torch.bfloat16),
                (128, 3, torch.bfloat16),
                (72, 4, torch.bfloat16),
                (64, 2, torch.float32),
            ]
        ),
    ],
)
def test_an_interaction_block_is_two_programs(tf32, width, depth, dtype):
    arguments = graph(edges=EDGES, width=width, dtype=dtype)
    backend = fused(Block(width, depth).to(DEVICE, dtype), arguments, rules=2)
    assert set(backend.applied) <= {"dense_layers", "split_linear", "segment_sum", "dedupe"}


def test_inference_writes_no_edge_rows_but_its_result():
    block, arguments = Block(32, 3).to(DEVICE, HALF), graph(edges=EDGES, dtype=HALF)
    backend = fused(block, arguments, rules=2, context=torch.no_grad)
    assert [len(stage.outputs) for stage in stages(backend)] == [1, 1]
    assert len(wide_on_edges(backend, EDGES, 32)) == 1


ACTIVATIONS = {
    "relu": F.relu,
    "relu_": lambda x: F.relu(x, inplace=True),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": lambda x: F.softplus(x) - math.log(2),
    "softplus_of_small_numbers": lambda x: F.softplus(x - 9) * 4096,
    "elu": F.elu,
    "elu_near_zero": lambda x: F.elu(x / 1024) * 1024,
    "tanh": torch.tanh,
    "mish": F.mish,
    "softsign": F.softsign,
    "tanhshrink": F.tanhshrink,
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-3),
    "of_zero": lambda x: (x * x + 0.1).log() / (x * x + 0.5).sqrt(),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation(name):
    def fn(x, w1, b, w2):
        return F.linear(ACTIVATIONS[name](F.linear(x, w1, b)), w2)

    backend = fused(fn, [rows(20), *half((40, 20), (40,), (9, 40))])
    assert not backend.calls("mm")


@pytest.mark.parametrize(
    ("batch", "slopes", "is_taken"),
    [((), 1, True), ((), 32, True), ((2,), 1, True), ((2,), 32, False)],
)
def test_learnt_slopes(batch, slopes, is_taken):
    def fn(x, w1, slopes, w2):
        return F.linear(F.prelu(F.linear(x, w1), slopes), w2)

    x = rand(*batch, 32, 32, dtype=HALF)
    backend = check(fn, [x, *half((32, 32), (slopes,), (32, 32))])
    assert ("dense_layers" in backend.applied) == is_taken


def test_padding_does_not_reach_the_next_layer():
    def fn(x, w1, w2):
        return F.linear(1 / F.linear(x, w1), w2)  # infinite in the columns past the 20th

    x, w1, w2 = rows(24), *half((20, 24), (20, 20))
    fused(fn, [(t.detach().abs() + 0.1).requires_grad_() for t in (x, w1)] + [w2])


MESSAGES = {
    "gated": lambda z, w, v, c: F.linear(z, w).sigmoid() * F.softplus(F.linear(z, v)),
    "gate_of_one_number": lambda z, w, v, c: (
        (m := F.silu(F.linear(z, w))) * F.linear(m, v[:1, :32]).sigmoid()
    ),
    "weighted": lambda z, w, v, c: F.linear(F.linear(z, w).tanh(), v[:, :32]) * c.cos()[:, None],
    "one_weight_twice": lambda z, w, v, c: F.linear(
        F.linear(F.linear(z, w).tanh(), (u := v[:, :32])).tanh(), u
    ),
    "matmul": lambda z, w, v, c: (z @ w.T).tanh() @ v[:, 32:64],
}


@pytest.mark.parametrize("name", MESSAGES)
def test_messages_and_their_sum(name):
    def fn(x, e, senders, receivers, *others):
        z = torch.cat([x[senders], x[receivers], e], -1)
        return total(MESSAGES[name](z, *others), receivers)

    fused(fn, [*graph(edges=EDGES, dtype=HALF), *half((32, 96), (32, 96), (EDGES,))])


def test_a_mean_with_a_hub_and_nodes_without_edges():
    def fn(x, e, senders, receivers, w):
        m = F.linear(e, w).tanh() * x[senders]
        return x.new_zeros(x.shape).index_reduce(0, receivers, m, "mean", include_self=False)

    x, e, senders, receivers = graph(edges=300, dtype=HALF)
    receivers = torch.where(receivers < 6, 3, receivers % 9)
    fused(fn, [x, e, senders, receivers, *half((32, 32))])


def test_a_maximum_reads_the_rows_that_the_layers_wrote():
    def fn(x, e, senders, receivers, w1, w2):
        m = F.linear(F.linear(torch.cat([x[receivers], x[senders]], -1), w1).tanh(), w2)
        return x.new_zeros(x.shape).index_reduce(0, receivers, m, "amax", include_self=False)

    fused(fn, [*graph(edges=EDGES, dtype=HALF), *half((32, 64), (32, 32))], eps=0.02)  # ties


def test_a_hidden_layer_that_the_caller_takes_too():
    def fn(x, w1, w2):
        hidden = F.linear(x, w1).tanh()
        return hidden, F.linear(hidden, w2), hidden.sum(-1)

    fused(fn, [rows(32), *half((32, 32), (32, 32))])


@pytest.mark.parametrize("width", [32, 96, 160])
def test_norms_before_and_between_the_layers(width):
    first, second = (mlp(width, width, norm=nn.LayerNorm) for _ in range(2))
    model = nn.Sequential(nn.LayerNorm(width), first, nn.SiLU(), second).to(DEVICE, HALF)
    backend = fused(model, [rows(width, 70)])
    assert len(stages(backend)) == (2 if width == 32 else 6)


def test_an_embedding_of_few_features():
    fused(mlp(3, 32, 32, norm=nn.LayerNorm).to(DEVICE, HALF), [rows(3)])


def test_frozen_layers_and_inputs_without_gradients():
    model = mlp(32, 32, 32, 32).to(DEVICE, HALF)
    model[2].requires_grad_(False)
    backend = fused(model, [rows(32).detach()])
    assert sum(value.op == "outer" for stage in stages(backend) for value in stage.values) == 2


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("edges", [50, 150])
def test_a_batch(shared, edges, monkeypatch):
    """With more edges, each member has tiles of its own."""
    monkeypatch.setattr("meshfuse.kernels.graph.tiles.MIN_MEMBER_TILES", 1)
    e = rand(1 if shared else 3, edges, 32, dtype=HALF)
    arguments = [rand(3, NODES, 32, dtype=HALF), e, index(count=edges), index(count=edges)]
    fused(Expanding(Block(32)).to(DEVICE, HALF), arguments, rules=2)


def test_the_members_parts_of_a_shared_gradient_are_written_as_autocast_rounds_them():
    def fn(x, e, w1, w2):
        both = torch.cat([e.expand(len(x), -1, -1), x], -1)
        return F.linear(F.linear(both, w1).tanh(), w2)

    arguments = [rand(3, EDGES, 32, grad=False), rand(EDGES, 32), weight(32, 64), weight(32, 32)]
    backend = fused(fn, arguments, context=lambda: torch.autocast(DEVICE, HALF), eps=1e-3)
    written = backend.calls("row_tiles")[-1].meta["val"]
    assert [t.dtype for t in written if t.shape[:2] == (3, EDGES)] == [HALF]


class Expanding(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, e, *edges):
        return self.block(x, e.expand(len(x), -1, -1), *edges)


def test_neighbours_along_an_axis_with_a_scale_for_each_member():
    def fn(x, w1, w2, scale):
        return F.linear(F.linear(x, w1).tanh() * scale, w2)

    for grad in (False, True):
        torch.compiler.reset()
        scale = rand(5, 1, 1, 32, dtype=HALF, grad=grad)
        check(fn, [rand(5, 3, 7, 32, dtype=HALF), *half((32, 32), (32, 32)), scale])


@pytest.mark.parametrize(
    "cut", [(slice(None), slice(1, 33)), (slice(None, None, 2), slice(0, 64, 2))]
)
def test_rows_that_are_not_aligned_or_not_dense(cut):
    def fn(x, w1, w2):
        return F.linear(F.linear(x[cut], w1).tanh(), w2)

    fused(fn, [rows(65), *half((32, 32), (32, 32))])


@pytest.mark.parametrize("edges", [0, 1])
def test_hardly_any_edges(edges):
    check(Block(32).to(DEVICE, HALF), graph(edges=edges, dtype=HALF))


def test_dynamic_sizes_compile_once():
    block, backend = Block(32).to(DEVICE, HALF), Traced()
    compiled = lambda fn: torch.compile(fn, backend=backend, dynamic=True, fullgraph=True)  # noqa: E731
    for nodes, edges in [(12, 70), (17, 131)]:
        assert_same(block, graph(nodes, edges, dtype=HALF), compiled)
    assert backend.applied["dense_layers"] == 2 * backend.record.graphs


def test_autocast_keeps_a_narrow_copy_of_the_input():
    def autocast():
        return torch.autocast(DEVICE, HALF)

    class Flipped(Block):
        def forward(self, x, e, *edges):
            return super().forward(x, e.flip(0), *edges)

    backend = fused(Flipped(32).to(DEVICE), graph(edges=EDGES), rules=2, context=autocast, eps=1e-3)
    saved = [n.meta["val"] for n in backend.graphs[0].graph.output_node().args[0][2:]]
    assert {t.dtype for t in saved if t.numel() == EDGES * 32} == {HALF}


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_weighted_sum_writes_no_rows_that_are_wider_than_the_layers(dtype):
    def fn(e, x, senders, receivers, w1, w2):
        return total(F.linear(F.gelu(F.linear(e, w1)), w2) * x[senders], receivers)

    rows, edges = (
        (rand(EDGES, 32, dtype=HALF), rand(NODES, 32, dtype=dtype)),
        graph(edges=EDGES)[2:],
    )
    backend = fused(fn, [*rows, *edges, *(weight(32, 32, dtype=HALF) for _ in range(2))], eps=1e-3)
    assert ("messages" in backend.applied) == (dtype != HALF)
    calls = backend.calls("row_tiles") + backend.calls("walk_segments")
    assert {t.dtype for call in calls for t in call.meta["val"] if t.shape[1] == EDGES} == {HALF}


def test_a_weighted_sum_of_single_numbers_stays_with_the_layers():
    def fn(e, share, receivers, w1, w2):
        scores = F.linear(F.gelu(F.linear(e, w1)), w2).squeeze(-1)
        return share.new_zeros(NODES).index_add(0, receivers, scores * share)

    rows = rand(EDGES, 32, dtype=HALF), rand(EDGES, dtype=HALF), index(NODES, EDGES)
    backend = fused(fn, [*rows, weight(32, 32, dtype=HALF), weight(1, 32, dtype=HALF)])
    assert "messages" not in backend.applied


def test_checkpointing():
    class Checkpointed(Block):
        def forward(self, *arguments):
            return checkpoint(Block.forward, self, *arguments, use_reentrant=False)

    fused(Checkpointed(32).to(DEVICE, HALF), graph(edges=EDGES, dtype=HALF), rules=2)


def test_dropout_uses_one_mask_forward_and_backward():
    def fn(x, w):
        return F.dropout(F.linear(x, w).exp(), 0.25)

    x, w, backend = rows(32), torch.eye(32, device=DEVICE, dtype=HALF), Traced()
    out = torch.compile(fn, backend=backend)(x, w)
    out.sum().backward()
    assert backend.applied["dense_layers"] == 1
    assert 0.2 < (out == 0).float().mean() < 0.3
    torch.testing.assert_close(out, (out != 0) * x.exp() / 0.75, rtol=3e-3, atol=0)
    torch.testing.assert_close(x.grad, out, rtol=3e-3, atol=0)


def _dropout_in_a_residual(x, w1, w2):
    z = torch.cat([F.dropout(x, 0.3), x.sin()], -1)
    return z + F.linear(F.linear(z, w1).tanh(), w2)


DROPOUTS = {
    "of_an_input": lambda x, w1, w2: F.linear(F.linear(F.dropout(x, 0.3), w1[:, :32]).tanh(), w2),
    "in_a_residual": _dropout_in_a_residual,
    "checkpointed": lambda x, w1, w2: checkpoint(
        lambda x: F.linear(F.dropout(F.linear(x, w1[:, :32]).tanh(), 0.3), w2),
        x,
        use_reentrant=False,
    ),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_draws_what_eager_draws(name):
    def seeded(fn):
        return lambda *given: (torch.manual_seed(1), fn(*given))[1]

    fn, arguments, backend = DROPOUTS[name], [rows(32, 40), *half((32, 64), (64, 32))], Traced()
    with torch._inductor.config.patch(fallback_random=True):
        ours = evaluate(fn, arguments, lambda fn: seeded(torch.compile(fn, backend=backend)))
    torch.testing.assert_close(ours, evaluate(fn, arguments, seeded), atol=0.02, rtol=0.01)
    assert backend.applied["dense_layers"] == 1


GATES = {
    "chunk": lambda h: F.silu((halves := h.chunk(2, -1))[0]) * halves[1],
    "split": lambda h: (halves := h.split(32, dim=1))[0].tanh() * halves[1].sigmoid(),
    "slices": lambda h: h[:, 32:] * F.gelu(h[:, :32]),
    "glu": F.glu,
}


@pytest.mark.parametrize("name", GATES)
def test_a_linear_whose_halves_gate_each_other(name):
    def fn(x, w1, b, w2):
        return F.linear(GATES[name](x @ w1.T if name == "slices" else F.linear(x, w1, b)), w2)

    backend = fused(fn, [rows(32, 40), *half((64, 32), (64,), (32, 32))])
    assert not wide_on_edges(backend, 64, 40)


def test_halves_that_are_interleaved_stay_one_linear():
    def fn(x, w1, w2):
        hidden = F.linear(x, w1)
        return F.linear(hidden[:, ::2].tanh() * hidden[:, 1::2], w2)

    assert wide_on_edges(fused(fn, [rows(32, 40), *half((64, 32), (32, 32))]), 64, 40)


def test_a_long_narrow_mlp_is_several_programs():
    fused(mlp(*[32] * 9).to(DEVICE, HALF), [rows(32, 40)], rules=2, context=torch.no_grad)


def test_an_input_that_the_caller_overwrites_before_backward():
    block, (x, e, *edges) = Block(32).to(DEVICE, HALF), graph(edges=EDGES, dtype=HALF, grad=False)

    def gradients(fn):
        given = x.clone(), e.clone()
        loss = sum(out.float().square().sum() for out in fn(*given, *edges))
        for tensor in given:
            tensor.zero_()
        return torch.autograd.grad(loss, [block.edge[0].weight, block.node[0].weight])

    compiled = torch.compile(block, backend=Traced())
    torch.testing.assert_close(gradients(compiled), gradients(block), rtol=0.02, atol=0.5)


def test_nan_stays_in_its_row_and_its_segment():
    block, (x, e, senders, receivers) = (
        Block(32, activation=nn.ReLU).to(DEVICE, HALF),
        graph(edges=EDGES, dtype=HALF),
    )
    e.data[-1, 3] = math.nan
    arguments = x, e, senders, receivers
    ours = evaluate(block, arguments, lambda fn: torch.compile(fn, backend=Traced()))
    eager = evaluate(block, arguments)
    for mine, theirs in zip(ours[0] + ours[2][:2], eager[0] + eager[2][:2], strict=True):
        assert torch.equal(mine.isnan(), theirs.isnan())


def test_the_same_bits_every_time():
    block, arguments = Block(32).to(DEVICE, HALF), graph(edges=EDGES, dtype=HALF)
    compiled = lambda fn: torch.compile(fn, backend=Traced())  # noqa: E731
    first, second = (evaluate(block, arguments, compiled) for _ in range(2))
    assert all(map(torch.equal, first[0] + first[2], second[0] + second[2]))


@pytest.mark.parametrize(("width", "dtype"), [(512, HALF), (32, torch.float32)])
def test_wide_layers_and_true_float32_are_left_to_affine(width, dtype):
    backend = check(mlp(width, width, width).to(DEVICE, dtype), [rand(8, width, dtype=dtype)])
    assert backend.applied == {"affine": 1}


def test_a_write_between_two_layers_is_declined():
    def fn(x, w1, w2):
        hidden = F.linear(x, w1).tanh()
        x.mul_(2)
        return F.linear(hidden, w2) + x

    backend = check(fn, [t.detach() for t in (rows(32), *half((32, 32), (32, 32)))])
    assert "may be written" in backend.reasons("dense_layers")


def test_through_inductor():
    arguments = graph(edges=EDGES, dtype=HALF)
    assert_same(Block(32).to(DEVICE, HALF), arguments, compile_for_real)


def test_a_wide_gate_has_a_stage_for_its_two_gradients():
    def fn(e, w, v):
        return F.linear(e, w).sigmoid() * F.linear(e, v).tanh()

    backend = fused(fn, [rows(128, 70), *half((128, 128), (128, 128))])
    outers = [sum(value.op == "outer" for value in stage.values) for stage in stages(backend)]
    assert outers == [0, 0, 1, 1]


@pytest.mark.parametrize(("activation", "kept"), [(nn.ReLU, 0), (nn.GELU, 1)])
def test_forward_keeps_a_layer_only_behind_a_long_activation(activation, kept):
    backend = fused(mlp(96, 96, 96, 96, activation=activation).to(DEVICE, HALF), [rows(96, 70)])
    assert len(stages(backend)[0].outputs) == 1 + kept


@pytest.mark.parametrize(
    ("width", "dtype", "depth", "applied"),
    [
        (128, torch.float16, 3, {"dense_layers": 1}),
        (160, torch.float16, 3, {"dense_layers": 1, "affine": 1}),
        (192, torch.float16, 2, {"dense_layers": 1}),
        (200, torch.float16, 2, {"affine": 1}),
        (64, torch.float32, 3, {"dense_layers": 2}),
    ],
)
def test_by_default_it_leaves_what_would_spill(tf32, width, dtype, depth, applied):
    with torch.device("meta"):
        layers = [each for _ in range(depth) for each in (nn.Linear(width, width), nn.GELU())]
        report = meshfuse.explain(
            nn.Sequential(*layers).to(dtype), [torch.empty(1 << 18, width, dtype=dtype)]
        )
    assert report.applied == applied


def test_a_gate_with_many_inputs_is_declined_in_tf32(tf32):
    def update(x, a, b, c, w):
        return (F.linear(x, w) + a).sigmoid() * b + c

    rows = [torch.empty(1 << 18, 64, device="meta") for _ in range(4)]
    report = meshfuse.explain(update, [*rows, torch.empty(64, 64, device="meta")])
    assert "dense_layers" not in report.applied
    assert "rows of 4 inputs" in " ".join(str(report).split())


@pytest.mark.parametrize("obstacle", ["an untested Triton", "too little shared memory"])
def test_rows_are_loaded_directly_where_they_cannot_be_fetched_ahead(obstacle, monkeypatch):
    def launch(kernel, *arguments, **options):
        asked.append(arguments[-1].size)
        if asked[-1]:
            raise triton.OutOfResources(asked[-1] + 1, 1, "shared memory")
        right(kernel, *arguments, **options)

    asked, right = [], tiles.launch
    monkeypatch.setattr(tiles, "launch", launch)
    if obstacle == "an untested Triton":
        monkeypatch.setattr("meshfuse.versions.is_tested", lambda *_: False)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).to(DEVICE, torch.half)
    assert check(model, [rand(211, 32, dtype=torch.half)]).applied["dense_layers"]
    assert any(asked) == (obstacle == "too little shared memory")


@pytest.mark.parametrize("room", [5 << 10, 13 << 10, 17 << 10, 33 << 10])
def test_blocks_take_turns_in_a_small_buffer(room, monkeypatch):
    """The least holds only the parameters and a block of half precision. Tables are float32."""
    monkeypatch.setattr(tiles, "choose_tile", lambda *_: Tile(4, 1, room))
    fused(Block(24).to(DEVICE, HALF), graph(edges=EDGES, width=24, dtype=HALF), rules=2)


@pytest.mark.parametrize(
    ("kind", "count"),
    [({}, 2), ({"norm": nn.RMSNorm}, 2), ({"activation": nn.GELU}, 3), ({"depth": 3}, 4)],
)
def test_a_light_layer_shares_the_stage_of_its_norm(kind, count):
    arguments = graph(edges=EDGES, width=96, dtype=HALF)
    backend = fused(Block(96, **kind).to(DEVICE, HALF), arguments, rules=2)
    assert sum(call.args[5] == EDGES for call in backend.calls("row_tiles")) == 1 + count


def test_gelu_in_tf32_is_as_accurate_as_float32_needs(tf32):
    """The interpreter multiplies in full float32, so no matmul's error hides the activation's."""
    fused(mlp(50, 200, 20, activation=nn.GELU).to(DEVICE), [rand(70, 50)])
