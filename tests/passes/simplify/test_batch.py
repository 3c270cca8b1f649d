import cProfile
import gc
import operator
import os
import random
import time

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Traced, assert_same, check, compile_for_real, index, rand
from torch.fx.experimental.proxy_tensor import make_fx

import meshfuse
from meshfuse.bench import boundaries
from meshfuse.compiler.options import read_options
from meshfuse.compiler.pipeline import rewrite
from meshfuse.diagnostics.report import Report
from meshfuse.graph.decisions import Record
from meshfuse.graph.editor import Editor
from meshfuse.passes.context import Context, Settings
from meshfuse.passes.simplify.batch.join import batch

LENGTHS = (5, 7, 1, 0, 4)
F64 = torch.float64


def pieces(*shape, lengths=LENGTHS):
    """None in `shape` stands for the rows."""
    return [rand(*(n if size is None else size for size in shape), dtype=F64) for n in lengths]


def chain(x):
    return (x.sin() * 2 + x).tanh().exp() / 3


def on_each(function, shared=0):
    return lambda *tensors: [function(x, *tensors[:shared]) for x in tensors[shared:]]


def batched_calls(backend):
    return [d.reason for d in backend.record.applied if d.rule == "batch"]


ROWWISE = [
    lambda x, w: x * w[0],
    lambda x, w: torch.where(x > 0, x, w[1]).float().double(),
    lambda x, w: x @ w,
    lambda x, w: F.linear(x, w, w[0]),
    lambda x, w: torch.einsum("anb,ab->na", x, w[:3])[None].expand(4, -1, -1).permute(2, 1, 0),
    lambda x, w: x.softmax(-1) + x.sum(0) + x.amax(2, keepdim=True) + x.mean((0, 2))[:, None],
    lambda x, w: x / torch.linalg.norm(x, dim=0),
    lambda x, w: torch.stack([x[2], x[0] * x[..., 1:2][1], x[1]]),
    lambda x, w: torch.cat([x[:, :, 2:], x.narrow(2, 0, 2)], -1),
    lambda x, w: torch.stack(x.unbind(0)[::-1]),
    lambda x, w: x.unflatten(2, (2, 2)).transpose(2, 3).flatten(2),
    lambda x, w: x.reshape(3, x.shape[1], 4, 1).squeeze(3),
    lambda x, w: x + w[(x[0, :, 0] > 0).long()],
    lambda x, w: x[:, :, (w[0] > 0).long()].index_select(0, (w[1, :3] > 0).long()),
    lambda x, w: F.layer_norm(x, (4,), w[0]).cumsum(0),
]
MIXING = [
    lambda x, w: x - x.mean(1, keepdim=True),
    lambda x, w: x / (1 + x.sum().abs()),
    lambda x, w: x.softmax(1),
    lambda x, w: x.cumsum(1),
    lambda x, w: x.flip(1),
    lambda x, w: x.roll(1, 1),
    lambda x, w: x @ x.mT @ x,
    lambda x, w: x.reshape(-1, 3, 4).transpose(0, 1),
    lambda x, w: torch.cat([x[:, 1:], x[:, :1]], 1),
    lambda x, w: x * x.shape[1],
    lambda x, w: x + torch.arange(x.shape[1], device=x.device)[:, None],
    lambda x, w: x + x[:, :1],
]


@pytest.mark.parametrize("step", ROWWISE)
def test_work_that_keeps_rows_apart_is_computed_once(step):
    fn = on_each(lambda x, w: chain(step(x.cos(), w)).contiguous(), shared=1)
    backend = check(
        fn, (rand(4, 4, dtype=F64), *pieces(3, None, 4, lengths=(5, 7, 2, 6))), eps=1e-7
    )
    assert len(batched_calls(backend)) == 1
    assert "4 subgraphs" in batched_calls(backend)[0]
    assert sum(node.target == "cos" for node in backend.rewritten[0].graph.nodes) == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("MESHFUSE_PROGRAMS", "24"))))
def test_random_mixtures_match_eager(seed):
    draw = random.Random(seed)
    steps = [MIXING[seed % len(MIXING)], *draw.sample(ROWWISE[2:] + MIXING, 3)]
    draw.shuffle(steps)
    lengths = [draw.randint(1, 4) for _ in range(4)]  # so that other axes are as long
    shown = draw.randrange(len(steps))

    def function(x, w):
        values = []
        for step in steps:
            values.append(x := step(x, w).sin() + x)
        return x, values[shown] * 2

    check(
        on_each(function, 1),
        (rand(4, 4, dtype=F64), *pieces(3, None, 4, lengths=lengths)),
        eps=1e-10,
    )


def test_empty_and_single_rows_and_results_that_are_edited():
    def fn(*xs):
        results = [chain(x) for x in xs]
        return results, xs[0].cos()

    backend = check(fn, pieces(2, None, 3), {})
    assert batched_calls(backend) == ["computed 5 subgraphs of 6 calls as one"]
    results, _ = torch.compile(fn, backend=Traced())(*pieces(2, None, 3))
    assert len({result.untyped_storage().data_ptr() for result in results}) == len(LENGTHS)


def test_equal_lengths():
    backend = check(on_each(chain), pieces(2, None, lengths=(6,) * 4))
    assert backend.applied["batch"] == 1


def test_a_constant_that_differs_keeps_them_apart():
    def fn(*xs):
        return [chain(x * factor) for x, factor in zip(xs, (1.5, 2.5, 3.5), strict=True)]

    backend = check(fn, pieces(None, 3, lengths=(4, 5, 6)))
    assert "batch" not in backend.applied
    assert "constant differs" in backend.reasons("batch")


def test_stages_that_depend_on_each_other_make_no_cycle():
    def fn(*xs):
        for _ in range(3):
            xs = [chain(x) for x in xs]
            total = sum(x.sum() for x in xs)
            xs = [x.flip(0) + total / 9 for x in xs]
        return xs

    assert len(batched_calls(check(fn, pieces(None, 3)))) == 3


def test_a_subgraph_that_feeds_another_is_not_joined_with_it():
    def fn(x, y):
        return chain(torch.cat([chain(x), y]))

    assert "batch" not in check(fn, pieces(None, 3, lengths=(4, 5))).applied


def test_writes_in_between():
    def fn(scale, *xs):
        scale, out, results = scale * 1, xs[0].new_zeros(9, 3), []
        for x in xs:
            out[: len(x)] = chain(x)
        for x in xs:
            results.append((x * scale).cosh().log() + 1)
            scale[0] = 2
        return out, results

    backend = check(fn, [t.detach() for t in (rand(3, dtype=F64), *pieces(None, 3))])
    assert len(batched_calls(backend)) == 1
    assert "may be written" in backend.reasons("batch")


@pytest.mark.parametrize("method", ["index_copy", "index_copy_", "index_add"])
def test_scatters_merge_and_the_later_one_wins(method):
    targets = [torch.randperm(8, device=DEVICE)[:n] for n in LENGTHS]

    def fn(base, *tensors):
        out = base * 1
        for x, target in zip(tensors[:5], tensors[5:], strict=True):
            out = getattr(out, method)(1, target, chain(x))
        return out

    backend = check(fn, (rand(2, 8, 3, dtype=F64), *pieces(2, None, 3), *targets))
    assert "merged 5 scatters" in batched_calls(backend)


def other(x):
    return (x.cos() * 3 - x).sigmoid().sqrt() + 1


def a_write_between_two_readers(a, b, c):
    a, b = a.detach().clone(), b.detach().clone()
    first = chain(a)
    a[0] = 9.0
    return first, other(a), other(b), chain(b)


def two_modes(a, b, c):
    with torch.no_grad():
        first = chain(a)
    trained = other(a), other(b)
    with torch.no_grad():
        return first, trained, chain(b), other(a + 1), other(b + 1)


def keywords_in_two_orders(a, b, c):
    return chain(a.clamp(min=a.cos() - 1, max=a.cos())), chain(
        b.clamp(max=b.cos(), min=b.cos() - 1)
    )


def a_result_without_a_gradient(a, b, c):
    def root(x):
        return chain((x * c[0]).abs().sqrt())

    return root(a).sum(), root(b * 0).detach().amax()


def a_result_that_is_read_too(a, b, c):
    return (y := chain(a)), other(y), other(c), chain(b)


def several_results(a, b, c):
    return [(other(y), y.cos().exp().tan()) for y in map(chain, (a, b, c))]


def no_columns(a, b, c):
    return [chain(x[:, :0].unsqueeze(1)) + 1 for x in (a, b, c)]


@pytest.mark.parametrize(
    "fn",
    [
        a_write_between_two_readers,
        two_modes,
        keywords_in_two_orders,
        a_result_without_a_gradient,
        a_result_that_is_read_too,
        several_results,
        no_columns,
    ],
)
def test_entangled_subgraphs(fn):
    check(fn, pieces(None, 3, lengths=(5, 7, 9)))


def test_a_result_that_gives_only_its_shape_gets_no_gradient():
    def fn(a, b, c):
        return chain(a), chain(b), a[0].expand_as(chain(c))

    arguments = pieces(None, 3, lengths=(5, 7, 9))
    backend = Traced()
    sum(y.sum() for y in torch.compile(fn, backend=backend)(*arguments)).backward()
    assert backend.applied["batch"]
    assert [x.grad is None for x in arguments] == [False, False, True]


def test_results_keep_their_strides():
    backend = check(
        on_each(lambda x: chain(x.permute(2, 0, 1))), pieces(2, None, 3, lengths=(5, 7, 9))
    )
    assert backend.applied == {"batch": 1}


def test_lengths_may_vary():
    fn, backend = on_each(lambda x: chain(x.reshape(len(x), 2, -1))), Traced()
    compiled = torch.compile(fn, backend=backend, dynamic=True)
    for lengths in ((5, 7, 9), (11, 3, 8)):
        assert_same(fn, pieces(None, 6, lengths=lengths), lambda _: compiled)
    assert backend.applied["batch"] == 1


def test_few_large_subgraphs_stay_apart():
    xs = [torch.empty(rows, 64, device=DEVICE) for rows in (9000, 8000, 5, 6, 7, 8)]
    assert "4 subgraphs" in str(meshfuse.explain(on_each(chain), xs))
    assert "few and large" in str(meshfuse.explain(on_each(chain), xs[:2]))


def rewritten(module):
    record = Record()
    rewrite(module, read_options(None, None)[0], record)
    return Report(record)


def test_work_that_waits_for_a_collective_stays_apart_from_the_rest():
    collectives = torch.ops._c10d_functional

    def fn(sent, *local):
        received = collectives.wait_tensor(collectives.all_reduce(sent, "sum", "0"))
        return [chain(x) for x in (*local, *received.split([2, 3, 4, 5]))]

    xs = [t.detach() for t in pieces(None, 3, lengths=(14, 6, 7, 8))]
    report = str(rewritten(make_fx(fn, tracing_mode="fake")(*xs)))
    assert "3 subgraphs" in report
    assert "4 subgraphs" in report


def test_constants_that_were_captured_separately_are_merged():
    def fn(*xs):
        return [chain(x * torch.tensor([1.0, 2.0, 3.0])) for x in xs] + [
            torch.tensor([1.0, 2.0, 4.0])
        ]

    xs = [torch.randn(n, 3) for n in LENGTHS]
    module = make_fx(fn, tracing_mode="fake")(*xs)
    assert "5 subgraphs" in str(rewritten(module))
    assert len(module.graph.find_nodes(op="get_attr")) == 2
    torch.testing.assert_close(module(*xs), fn(*xs))
    assert "5 subgraphs" in str(meshfuse.explain(fn, xs))


def chains(groups, copies, calls, mixes_every=1000, ends=1):
    """A context for `groups` different chains of `calls` nodes, each in several `copies`."""
    graph, results = torch.fx.Graph(), []
    with torch._subclasses.FakeTensorMode():
        examples = [
            [torch.empty(2 + at % copies, 3) for _ in "ab"] for at in range(groups * copies)
        ]
    inputs = [graph.placeholder(f"x{at}") for at in range(groups * copies)]
    for at, (node, values) in enumerate(zip(inputs, examples, strict=True)):
        node.meta["val"] = values[0]
        for step in range(1, calls):
            add = torch.add, (node, at // copies * calls + step)
            node = graph.call_function(*(add if step % mixes_every else (torch.cumsum, (node, 0))))
            node.meta["val"] = values[step % 2]
            if step >= calls - ends:
                results.append(node)
    graph.output(results)
    editor = Editor(torch.fx.GraphModule({}, graph), checkpointed=False)
    return Context(editor, Settings(force=True), Record())


@pytest.mark.timed
@pytest.mark.parametrize(
    ("shape", "batches"), [((1, 1000, 100), 1), ((1, 2, 10_000, 10), 1000), ((500, 2, 10), 500)]
)
def test_the_rules_time_is_short(shape, batches):
    context = chains(*shape)
    start = time.process_time()
    batch(context)
    assert time.process_time() - start < 10
    assert len(context.record.applied) == batches


@pytest.mark.parametrize(
    "shape",
    [
        lambda n: (1, 2 * n, 5),
        lambda n: (n, 2, 5),
        lambda n: (1, 2, 5 * n, 5),
        lambda n: (1, 2 * n, 8, 1000, 5),
    ],
    ids=["copies", "pairs", "long", "whole subgraphs"],
)
def test_the_rules_work_is_linear(shape):
    def function_calls(size):
        context, profile = chains(*shape(size)), cProfile.Profile()
        profile.runcall(batch, context)
        assert context.record.applied
        return sum(entry.callcount for entry in profile.getstats())

    function_calls(2)  # imports, and fills caches
    assert function_calls(200) < 4.2 * function_calls(50)


@pytest.mark.parametrize("is_collecting", [True, False])
def test_the_collector_and_the_outputs_are_restored_after_an_error(is_collecting, monkeypatch):
    context = chains(2, 2, 5)
    monkeypatch.setattr(Record, "apply", lambda *_: 1 / 0)
    gc.enable() if is_collecting else gc.disable()
    try:
        with pytest.raises(ZeroDivisionError):
            batch(context)
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()
    (output,) = context.editor.graph.find_nodes(op="output")
    assert [node.target for node in output.args[0]] == [torch.add] * 2 + [operator.getitem] * 2


@pytest.mark.parametrize("explicit", [False, True])
def test_the_graph_of_a_dg_operator_stays_flat(explicit):
    reports = [
        meshfuse.explain(
            boundaries.right_hand_side, (*boundaries.arguments(300, n, DEVICE), explicit)
        )
        for n in (2, 8)
    ]
    assert reports[1].nodes_after - reports[0].nodes_after <= 6


def test_a_dg_operator_end_to_end():
    arguments = boundaries.arguments(100, 4, DEVICE)
    ours = compile_for_real(boundaries.right_hand_side)(*arguments)
    torch.testing.assert_close(ours, boundaries.right_hand_side(*arguments), rtol=1e-12, atol=1e-12)


def test_batched_gives_each_calls_values_and_gradients():
    def function(table, rows, more, scale):
        return {"sum": table[:, rows] + more["x"] * scale, "table": table.sum()}

    table = rand(2, 9, 3)
    calls = [(table, index(9, n), {"x": rand(2, n, 3)}, 0.5) for n in LENGTHS]
    run = meshfuse.batched(function, (None, 0, -2, None), {"sum": 1, "table": None})
    for ours in (run, torch.compile(run, backend=Traced(), fullgraph=True)):
        results = ours(calls), [function(*call) for call in calls]
        torch.testing.assert_close(*results)
        sources = table, calls[1][2]["x"]
        losses = (sum(each["sum"].square().sum() for each in side) for side in results)
        torch.testing.assert_close(*(torch.autograd.grad(loss, sources) for loss in losses))
    assert run([]) == []


@pytest.mark.parametrize(
    ("dims", "second", "message"),
    [
        ((0,), (3, 2), "in_dims"),
        ((0, 0), (3, 4), "only along axis 0"),
        ((0, None), (3, 2), "the same in every call"),
        ((0, 2), (3, 2), "cannot be 2"),
        ((0, 0), (4, 2), "different numbers of rows"),
    ],
)
def test_batched_names_what_does_not_fit(dims, second, message):
    calls = [(rand(5, 2), rand(5, 2)), (rand(3, 2), rand(*second))]
    with pytest.raises(ValueError, match=message):
        meshfuse.batched(torch.add, dims)(calls)
