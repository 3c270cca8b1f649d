import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, Traced, assert_same, check, compile_for_real, error, rand

import meshfuse
from meshfuse.ops.axes import Layout, arrange

LONG = 40  # a contraction that is not short
COPIES = ("clone", "mul", "div", "bmm", "mm")


def assert_folded(fn, arguments, **kwargs):
    backend = check(fn, arguments, **kwargs)
    assert backend.applied.get("matmul") == 1, backend.report
    assert not [call for name in COPIES for call in backend.calls(name)]
    return backend


def source_of(shape, order, **kwargs):
    """A tensor that has `shape` once it is permuted by `order`."""
    return rand(*(shape[order.index(axis)] for axis in range(len(shape))), **kwargs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 2, 0, 3), (1, 2, 3, 0)),
        ((0, 2, 1, 3), (0, 2, 3, 1)),
        ((2, 0, 1, 3), (2, 0, 3, 1)),
        ((2, 3, 0, 1), (0, 1, 2, 3)),
    ],
)
def test_permuted_operands_are_read_in_place_both_ways(left, right, dtype):
    q, k = (
        source_of((2, 3, 17, LONG), left, dtype=dtype),
        source_of((2, 3, LONG, 24), right, dtype=dtype),
    )
    backend = assert_folded(lambda q, k: q.permute(left) @ k.permute(*right) * 0.125, (q, k))
    assert all(call.meta["val"].is_contiguous() for call in backend.calls("strided_matmul"))


@pytest.mark.parametrize("seed", range(16))
def test_any_permutations_ranks_and_broadcasts(seed):
    draw = random.Random(seed)
    batch = [draw.randint(2, 3) for _ in range(3)]
    shapes = [
        [size if draw.random() < 0.7 else 1 for size in batch[draw.randint(0, 3) :]] + matrix
        for matrix in ([10, LONG], [LONG, 9])
    ]
    rank = max(map(len, shapes))
    orders = [draw.sample(range(n), n) for n in (*map(len, shapes), rank)]
    ending = draw.choice([torch.Tensor.contiguous, torch.flatten, torch.neg])

    def fn(a, b):
        return ending(((a.permute(orders[0]) / 3) @ b.permute(orders[1])).permute(orders[2]))

    assert_folded(fn, [source_of(*pair) for pair in zip(shapes, orders, strict=False)], eps=3e-7)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: torch.matmul(a.transpose(0, 1), b.movedim(1, 0).mT).mul_(2),
        lambda a, b: 0.5 * torch.bmm(a.swapaxes(0, 1).contiguous(), -b.permute(1, 2, 0)),
        lambda a, b: (a[0] @ torch.div(b[0].T, 4)).t().contiguous(),
        lambda a, b: torch.mm(a[0].mul(2), torch.t(b[1])),
        lambda a, b: torch.einsum("ihd,jhd->hij", a, b),
        lambda a, b: torch.einsum("i...d, j...d", [a, b]),
        lambda a, b: torch.einsum("ihd,jhd->ji", a * 3, b),
        lambda a, b: torch.einsum("ihd,jhd->jhi", a[:, :1], b).contiguous(),
        lambda a, b: torch.einsum("ihd,jgd->gihj", a, b) / 7,
    ],
)
def test_spellings(fn):
    assert_folded(fn, (rand(12, 9, LONG), rand(10, 9, LONG)), eps=3e-7)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: a.permute(0, 1, 2) @ a * 2,
        lambda a: (b := a.transpose(0, 1)) @ b,
        lambda a: (b := a * 2) @ b,
        lambda a: ((b := a.transpose(0, 1)) @ a / 2, b),
        lambda a: ((b := (a * 2).mT) @ a, b.sin()),
        lambda a: (p := a @ a, p.transpose(0, 2).contiguous()),
        lambda a: a.transpose(0, 1) @ a[0, 0] * 2,
        lambda a: a[0, 0] @ a.transpose(0, 2) * 2,
        lambda a: a[0, 0] @ a[1, :, 1] * 2,
        lambda a: a[:1].expand(LONG, -1, -1).mT @ a * 2,
        lambda a: (a @ a.detach()).mT.reshape(-1).add_(1),
        lambda a: a[:, :, :0] @ a[:, :0] * 2,
        lambda a: a @ a * 0,
        lambda a: torch.div(a @ a, 1e-30).clamp(-1, 1).detach(),
        lambda a: torch.einsum("iij,ijk->ik", a, a),
        lambda a: torch.einsum("ijk,lmk->il", a[:9], a[:9]),
    ],
)
def test_shared_degenerate_and_vector_operands(fn):
    check(fn, (rand(LONG, LONG, LONG, scale=0.2, dtype=torch.half),))


@pytest.mark.parametrize(
    ("shape", "grad", "folded"),
    [((), False, 2), ((1, 1), False, 2), ((1,) * 4, False, 1), ((), True, 0)],
)
def test_a_scale_that_is_a_tensor(shape, grad, folded):
    scale = torch.full(shape, 0.3, device=DEVICE, requires_grad=grad)
    operands = rand(10, 2, LONG), rand(2, LONG, 9)
    backend = check(
        lambda a, b, s: (a.transpose(0, 1) / s.sqrt()) @ b * s, (*operands, scale), eps=3e-7
    )
    assert f"and {folded} scales" in str(backend.report) if folded else not backend.applied


def test_integers_keep_their_fractional_scale():
    a = torch.randint(5, (2, LONG, LONG))
    assert not check(lambda a: (a.mT @ a * 0.5, (a * 0.5) @ a.float()), (a,)).applied


def test_a_scale_stays_before_autocasts_cast():
    def fn(a, b):
        return (a * 1e-6).transpose(0, 1) @ b / 2

    operands = rand(10, 2, LONG, scale=1e6), rand(2, LONG, 9)
    backend = check(fn, operands, context=lambda: torch.autocast(DEVICE, torch.half), eps=1e-3)
    assert "1 permutations and 1 scales" in str(backend.report)


def test_nothing_is_folded_across_a_write_or_a_switch_of_mode():
    def fn(a, b):
        own = a.sin()
        scaled = own * 2
        own.add_(1)
        with torch.no_grad():
            flipped = b.mT
        return scaled @ flipped * 3, own

    backend = check(fn, (rand(2, 10, LONG), rand(2, 9, LONG)), eps=3e-7)
    assert "0 permutations and 1 scales" in str(backend.report)


def test_a_later_write_to_an_operand_declines():
    def fn(a, b):
        own = a + 1
        product = (own * 2) @ b
        return product, own.zero_()

    assert "may be written" in check(fn, (rand(2, 10, LONG), rand(LONG, 9))).reasons("matmul")


@pytest.mark.parametrize("is_returned", [False, True], ids=["in the graph", "by the caller"])
def test_a_later_write_to_a_short_operand_of_which_eager_keeps_a_copy(is_returned):
    def fn(x):
        heads = x.sin().transpose(1, 2)
        scores = heads @ heads.mT
        return scores, heads if is_returned else heads.zero_().clone()

    def gradient(run):
        scores, heads = run(x)
        heads.detach().zero_()
        return torch.autograd.grad(scores.sum(), x)

    x = rand(2, 5, 2, 4)
    ours = gradient(torch.compile(fn, backend=(backend := Traced())))
    torch.testing.assert_close(ours, gradient(fn))
    assert "may be written" in backend.reasons("matmul")


def test_a_write_to_an_input_before_backward_is_an_error():
    x, w = rand(2, 10, 2 * LONG, grad=False), rand(2, 2, LONG, 9)
    out = compile_for_real(lambda x, w: x.view(2, 10, 2, LONG).transpose(1, 2) @ w)(x, w)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_sizes_may_vary():
    def fn(q, k):
        return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8).transpose(1, 2).flatten(2)

    backend = Traced()
    compiled = torch.compile(fn, backend=backend, dynamic=True)
    for length in (11, 16, 150):
        assert_same(
            fn, (rand(2, length, 3, LONG), rand(2, 9, 3, LONG)), lambda _: compiled, eps=3e-7
        )
    assert backend.applied == {"matmul": 1}


def test_attention_is_left_to_pytorch():
    def fn(q, k, v, mask):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        scores = (q @ k.mT / 8 + mask).float().softmax(-1).to(v.dtype)
        return (scores @ v).transpose(1, 2).contiguous()

    backend = check(fn, (*(rand(2, LONG, 2, LONG) for _ in "qkv"), rand(LONG, LONG)))
    assert "matmul" not in backend.applied
    assert backend.reasons("matmul").count("attention") == 2


def slicing(features, keys, w, temperature):
    """As in Transolver: nodes are pooled into slices, which attend to each other, and back."""
    features, keys = (t.transpose(1, 2).contiguous() for t in (features, keys))
    shares = (F.linear(keys, w) / temperature).softmax(-1)
    slices = torch.einsum("bhnc,bhng->bhgc", features, shares) / shares.sum(2)[..., None]
    slices = (slices @ slices.mT / 8).softmax(-1) @ slices
    return torch.einsum("bhgc,bhng->bhnc", slices, shares).transpose(1, 2).flatten(2)


def test_slicing_is_no_attention():
    arguments = *(rand(2, LONG, 2, 16) for _ in "fk"), rand(LONG, 16), rand(2, 1, 1) / 8 + 4
    backend = check(slicing, arguments, eps=1e-6)
    assert backend.applied["matmul"] == 2
    assert backend.reasons("matmul").count("attention") == 1  # between the slices


@pytest.mark.parametrize(("depth", "dtype"), [(1024, torch.float32), (1100, torch.float16)])
def test_a_deep_contraction_is_summed_in_parts(depth, dtype):
    def fn(a, b):
        return (a.permute(0, 2, 3, 1) @ b.transpose(1, 2) / 8).mT.contiguous()

    arguments = [rand(2, depth + 1, 2, width, dtype=dtype, grad=False)[:, 1:] for width in (5, 3)]
    sizes = dict(zip("bkhmn", (2, depth, 2, 5, 3), strict=True))
    layouts = (Layout.dense(letters, letters, sizes) for letters in ("bkhm", "bkhn", "bhnm"))
    assert arrange(*layouts).part == 512
    backend = Traced()
    assert_same(fn, arguments, lambda fn: torch.compile(fn, backend=backend))
    assert backend.applied == {"matmul": 1}


@pytest.mark.parametrize(
    ("fn", "size", "reason"),
    [
        (lambda a: (a.sin().transpose(1, 2) @ a.cos().transpose(1, 2).mT * 2).tanh(), 8, "fuses"),
        (lambda a: a.transpose(1, 2) @ a.transpose(1, 2).mT, 8, "only"),
        (lambda a: a.permute(2, 3, 0, 1) @ a.permute(2, 3, 1, 0), 256, "copying for cuBLAS"),
        (lambda a: a.transpose(1, 2) @ a.transpose(1, 2).mT, 256, None),
    ],
)
def test_when_it_pays(fn, size, reason):
    report = meshfuse.explain(fn, (torch.empty(size, 64, 4, 64, device=DEVICE, dtype=torch.half),))
    assert report.applied.get("matmul", 0) == (reason is None)
    assert all(reason in d.reason for d in report.declined if d.rule == "matmul")


@pytest.mark.parametrize("way", ["cublas", "kernel", "copies"])
@pytest.mark.parametrize("scale", [0.125, 3])
def test_every_way_gives_the_same(way, scale, monkeypatch):
    monkeypatch.setattr("meshfuse.ops.contraction.way_costs", lambda *_: {way: 0})

    def fn(q, k):
        return (q.permute(1, 2, 0, 3) @ k.permute(1, 2, 3, 0) * scale).mT.contiguous()

    assert_folded(fn, (rand(10, 2, 3, LONG), rand(9, 2, 3, LONG)), eps=3e-7)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_library_takes_what_one_batch_stride_expresses(order):
    a = source_of((2, 3, 4, 5), order, grad=False).permute(order)
    sizes = dict(zip("abmkn", (2, 3, 4, 5, 6), strict=True))
    b, out = (Layout.dense(letters, letters, sizes) for letters in ("abkn", "abmn"))
    arranged = arrange(Layout("abmk", tuple(a.shape), a.stride()), b, out)
    assert arranged.fits_cublas == (order[1] == order[0] + 1 and 3 in order[2:])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, x: torch.einsum("ks,ksm->sm", a, x.sin()), [(6, 50), (6, 50, 70)]),
        (lambda a, b: (a @ b).add_(1), [(90, 3, 3), (90, 3, 3)]),
        (lambda a, b: a @ b, [(70, 1, 4, 3), (70, 2, 3, 2)]),
        (lambda a, b: a @ b, [(500, 20), (20,)]),
        (lambda a, b: a @ b, [(7,), (7,)]),
        (lambda a, b: torch.einsum("bij,bij->b", a, b), [(300, 4, 5), (300, 4, 5)]),
        (lambda a, b: torch.einsum("mkb,kb->mb", a, b), [(50, 9, 30), (9, 30)]),
    ],
)
def test_a_short_contraction_is_a_multiply_and_a_sum(fn, shapes, dtype):
    backend = check(fn, [rand(*shape, dtype=dtype) for shape in shapes])
    assert "short contraction" in str(backend.report)
    forward = {str(node.target) for node in backend.graphs[0].graph.nodes}
    assert not forward & {"aten.bmm.default", "aten.mm.default"}


@pytest.mark.parametrize(("scale", "size"), [(1e-4, 30), (1e4, 1e-3)])
def test_copies_scale_the_float32_sum(scale, size, monkeypatch):
    monkeypatch.setattr("meshfuse.ops.contraction.way_costs", lambda *_: {"copies": 0})
    a, b = (
        rand(*s, scale=size, dtype=torch.half, grad=False) for s in ((10, 1, LONG), (3, LONG, 9))
    )
    ours = torch.compile(lambda a, b: a.transpose(0, 1) @ b * scale, backend=Traced())(a, b)
    assert error(ours, a.double().transpose(0, 1) @ b.double() * scale) < 1e-3


def test_the_caller_may_write_to_a_returned_operand_and_to_a_scale():
    def fn(x, w, v, s):
        h = x.sin()
        return (h[:, :LONG] * 0.5) @ w + (x.cos()[:, :LONG] * s) @ v, h

    operands = rand(10, 48, grad=False), rand(LONG, 9), rand(LONG, 9)
    grads = []
    for function in (fn, compile_for_real(fn)):
        out, h = function(*operands, scale := torch.full((1,), 2.0, device=DEVICE))
        h.zero_(), scale.add_(1)
        grads.append(torch.autograd.grad(out.sum(), operands[1:]))
    torch.testing.assert_close(*grads)


def test_views_of_a_short_contraction_keep_their_gradients():
    check(lambda a, b: ((y := a @ b).flatten(), y[:, 0], y), (rand(50, 3, 3), rand(50, 3, 3)))


def test_a_contraction_that_grows_is_no_longer_short():
    backend = Traced()
    compiled = torch.compile(lambda a, b: a @ b, backend=backend, dynamic=True)
    compiled(rand(5, 6), rand(6, 7))
    compiled(rand(50, 60), rand(60, 70))
    assert backend.applied == {"matmul": 1}
    assert backend.calls("mm")


def test_end_to_end():
    def fn(x, w, a, target):
        q = F.linear(x, w).view(2, 10, 2, LONG).transpose(1, 2)
        mixed = (q @ q.mT / 4).transpose(1, 2).reshape(2, 10, 20)
        return F.mse_loss(torch.einsum("ks,ksm->sm", a, mixed), target)

    operands = rand(2, 10, 16), rand(2 * LONG, 16, scale=0.2), rand(2, 10), rand(10, 20)
    assert_same(fn, operands, compile_for_real, eps=1e-6)
