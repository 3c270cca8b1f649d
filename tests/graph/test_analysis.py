"""Programs that the effects analysis has to give up on, in part or whole."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import EDGES, WIDTH, Traced, assert_same, check, graph, rand, weight
from torch.autograd import forward_ad


def layer(x, i, w):
    return F.linear(F.silu(F.linear(x[i], w)), w)


def arguments():
    x, _, senders, _ = graph()
    return x, senders, weight(WIDTH, WIDTH)


def test_a_tensor_reshaped_in_place_is_left_alone():
    def fn(x, i, w):
        first = layer(x, i, w).tanh()
        rows = (x * 2)[i]
        second = F.linear(rows.detach(), w.detach())
        return first, second.t_().relu()

    assert check(fn, arguments()).applied["messages"] == 1


def with_dual(x, i, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, -x), i, w)).tangent


@pytest.mark.parametrize(
    "region",
    [
        lambda x, i, w: torch.vmap(layer, (0, None, None))(torch.stack([x, -x]), i, w).sum(0),
        lambda x, i, w: torch.func.jvp(lambda x: layer(x, i, w), (x,), (-x,))[1],
        with_dual,
    ],
    ids=["vmap", "jvp", "dual"],
)
def test_the_rules_leave_only_a_transformed_region_alone(region):
    def fn(x, i, w):
        return layer(region(layer(x, i, w), i, w), i, w)

    backend = check(fn, arguments())
    assert backend.applied["messages"] == 2
    assert "torch.func" in backend.reasons("any")


def test_a_write_inside_vmap_is_seen_outside():
    def fn(x):
        y = x * 2
        before = y.sin()
        torch.vmap(lambda row: row.add_(1))(y)
        return before + 2 * y.sin()

    assert not check(fn, [rand(4, 8, grad=False)]).applied


def test_a_tensor_subclass_is_left_alone():
    from torch.testing._internal.two_tensor import TwoTensor

    x, i, w = (tensor.detach() for tensor in arguments())
    backend = Traced()
    out = torch.compile(layer, backend=backend, fullgraph=True)(TwoTensor(x, -x), i, w)
    torch.testing.assert_close((out.a, out.b), (layer(x, i, w), layer(-x, i, w)))
    assert not backend.applied
    assert "subclass TwoTensor" in backend.reasons("any")


@pytest.mark.parametrize("dynamic", [False, True])
def test_active_dropout_stays_between_the_layers(dynamic):
    model = torch.nn.Sequential(
        torch.nn.Linear(WIDTH, WIDTH),
        torch.nn.SiLU(),
        torch.nn.Dropout(0.5),
        torch.nn.Linear(WIDTH, 8),
    ).to(rand(1).device)
    backend, x = Traced(), rand(EDGES, WIDTH)
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    assert not torch.equal(compiled(x), compiled(x))
    assert "fused 2" not in str(backend.report)
    model.eval()
    torch.testing.assert_close(compiled(x), model(x))
    assert "fused 2" in str(backend.report)


def test_a_write_inside_a_checkpointed_region_is_seen_outside():
    def region(x):
        return x.mul_(2).cos()

    def fn(x):
        x = x + 1
        before = x.sin()
        inside = torch.utils.checkpoint.checkpoint(region, x, use_reentrant=False)
        return before - x.sin() + inside

    with torch.no_grad():
        assert not check(fn, (rand(4, grad=False),), fullgraph=False).applied


def test_a_hook_acts_on_the_earlier_readers_of_its_own_tensor_only():
    def fn(x, i, w):
        rows, twin = x[i], x[i]
        out = F.linear(rows, w) + twin
        rows.register_hook(lambda grad: grad * 3)
        return out

    check(fn, arguments(), fullgraph=False)


@pytest.mark.parametrize(
    ("later", "writes"),
    [
        (lambda h, i, table: F.mse_loss(h, table[: len(h)]), False),
        (lambda h, i, table: F.cross_entropy(h, i[: len(h)] % WIDTH) + table.sum(), False),
        (lambda h, i, table: F.embedding(i % WIDTH, table), False),
        (lambda h, i, table: F.embedding(i % WIDTH, table, max_norm=100.0), True),
    ],
    ids=["mse_loss", "cross_entropy", "embedding", "max_norm"],
)
def test_losses_and_embeddings_write_to_no_input(later, writes):
    def fn(x, i, table, scale):
        h = scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return h, later(h, i, table)

    x, i, table = arguments()
    backend = Traced()
    torch.compile(fn, backend=backend)(x, i, table.detach(), rand(WIDTH))
    assert ("written later" in backend.reasons("norm")) == writes
    assert ("norm" in backend.applied) != writes


def test_augmented_matmul_makes_a_new_tensor():
    def fn(x, i, w):
        y = z = x * 2
        z @= w
        return y + z

    check(fn, arguments())


def test_equal_operands_of_a_loop_stay_apart():
    def fn(x):
        start = (x.new_zeros((), dtype=torch.long), torch.zeros_like(x), torch.zeros_like(x))
        return torch.while_loop(lambda n, a, b: n < 3, lambda n, a, b: (n + 1, a + x, b + a), start)

    x = rand(8, grad=False)
    _, a, b = torch.compile(fn, backend=Traced(), fullgraph=True)(x)
    torch.testing.assert_close((a, b), (3 * x, 3 * x))


def test_a_view_whose_base_is_written_later():
    def fn(x, i, w):
        base = x[i] * 2
        with torch.no_grad():
            view = base[:]
        out = F.linear(torch.cat([x[i], view], -1), torch.cat([w, w], 1))
        return out, base.sin_()

    assert check(fn, arguments()).applied["split_linear"] == 1


@pytest.mark.parametrize("kind", ["reentrant", "selective", "nested"])
def test_other_kinds_of_checkpointing(kind):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    plain = partial(checkpoint, use_reentrant=False)
    wrapped = {
        "reentrant": lambda *given: checkpoint(layer, *given, use_reentrant=True),
        "selective": lambda *given: plain(layer, *given, context_fn=keep_products),
        "nested": lambda *given: plain(lambda *inner: plain(layer, *inner).sin(), *given),
    }[kind]
    eager = (lambda *given: layer(*given).sin()) if kind == "nested" else layer
    backend = Traced()
    assert_same(eager, arguments(), lambda _: torch.compile(wrapped, backend=backend))
    assert backend.applied["messages"] == 1


def test_an_inactive_dropout_that_is_written_and_returned():
    def fn(x):
        out = F.dropout(x * 2, 0.3, training=False)
        out[:2] = 0.5
        return out

    check(fn, (rand(4, 8),))
