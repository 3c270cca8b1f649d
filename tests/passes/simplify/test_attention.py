import pytest
import torch
from support import DEVICE, DTYPES, FORCE, Traced, check, rand

BATCH, HEADS, LENGTH, WIDTH = 2, 3, 20, 16


def operands(dtype=torch.float16, grad=False, mask=(BATCH, 1, 1, LENGTH)):
    shapes = [(BATCH, LENGTH, HEADS, WIDTH)] * 3 + [mask]
    return [rand(*shape, dtype=dtype, grad=grad) for shape in shapes]


def heads(q, k, v):
    return q.permute(0, 2, 1, 3), k.permute(0, 2, 3, 1), v.transpose(1, 2)


def exported(q, k, v, mask):
    q, k, v = heads(q, k, v)
    mixed = torch.softmax(q @ k / 4 + mask, -1) @ v
    return mixed.permute(0, 2, 1, 3).reshape(q.shape[0], q.shape[2], -1)


def scaled_operands(q, k, v, mask):
    q, k, v = heads(q, k, v)
    return (mask + (q * 0.5) @ (k * 0.5)).softmax(3) @ v


def guarded(q, k, v, mask):
    q, k, v = heads(q, k, v)
    weights = (q @ k + mask).softmax(-1)
    mixed = (torch.where(weights.isnan(), 0.0, weights) @ v).reshape(q.shape)
    return mixed.transpose(1, 2).flatten(2)


def widened(q, k, v, mask):
    q, k, v = heads(q, k, v)
    wide = torch.promote_types(q.dtype, torch.float32)
    return ((q @ k * 0.25).to(wide).softmax(-1).to(v.dtype) @ v).transpose(1, 2)


@pytest.mark.parametrize("fn", [exported, scaled_operands, guarded, widened])
@pytest.mark.parametrize("dynamic", [False, True])
def test_spellings(fn, dynamic):
    backend = check(fn, operands(), {}, dynamic=dynamic)
    assert backend.applied == {"attention": 1}
    assert not backend.calls("bmm")


@pytest.mark.parametrize("fn", [exported, guarded])
def test_the_heads_are_not_copied(fn):
    assert not check(fn, operands(), {}).calls("clone")


@pytest.mark.parametrize("shape", [(LENGTH,), (LENGTH, LENGTH), (BATCH, HEADS, LENGTH, LENGTH)])
def test_masks(shape):
    assert check(exported, operands(mask=shape)).applied == {"attention": 1}


@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_by_the_lowest_number_and_by_infinity(dtype):
    q, k, v, mask = operands(dtype)
    mask[0, ..., 5:] = -torch.inf
    mask[1, ..., 0 if dtype != torch.float16 else 5 :] = torch.finfo(dtype).min  # a whole row
    assert check(exported, (q, k, v, mask)).applied == {"attention": 1}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 3, LENGTH, 200])
@pytest.mark.parametrize("fn", [exported, guarded])
def test_nan_and_zeros_are_where_the_program_puts_them(fn, length, dtype):
    q, k, v = (rand(5, length, HEADS, WIDTH, dtype=dtype, grad=False) for _ in "qkv")
    mask = rand(5, 1, length, length, dtype=dtype, grad=False)
    mask[0, :, 0] = -torch.inf  # a query that sees no key
    q[1, 0, 0, 0] = k[2, 0, 1, 0] = v[3, 0, 2, 0] = mask[4, 0, 0, 0] = torch.nan
    ours, eager = torch.compile(fn, backend=(backend := Traced()))(q, k, v, mask), fn(q, k, v, mask)
    assert backend.applied == {"attention": 1}
    assert eager[0, 0].isnan().all() if fn is exported else not eager[0, 0].any()
    torch.testing.assert_close(ours, eager, equal_nan=True, atol=0.2, rtol=0.1)


def returns_its_weights(q, k, v, mask):
    q, k, v = heads(q, k, v)
    weights = (q @ k).softmax(-1)
    return weights @ v, weights


def shares_keys(q, k, v, mask):
    q, k, v = heads(q, k[:, :, :1], v)
    return (q @ k).softmax(-1) @ v


def writes_between(q, k, v, mask):
    weights = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).softmax(-1)
    q.mul_(2)
    return weights @ v.transpose(1, 2)


@pytest.mark.parametrize(
    ("fn", "settings", "reason"),
    [
        (returns_its_weights, {}, "read elsewhere"),
        (shares_keys, {}, "broadcast"),
        (writes_between, {}, "may be written"),
        (exported, {"grad": True}, "needs a gradient"),
        (exported, {"mask": (LENGTH, 1)}, "entry for each key"),
    ],
)
def test_near_misses(fn, settings, reason):
    backend = check(fn, operands(torch.float32, **settings), FORCE, eps=1e-6)
    assert "attention" not in backend.applied
    assert reason in backend.reasons("attention")


def test_a_softmax_over_the_queries_is_not_attention():
    def fn(q, k, v, mask):
        q, k, v = heads(q, k, v)
        return (q @ k).softmax(-2) @ v

    assert "attention" not in check(fn, operands(torch.float32)).applied


def test_strided_features_do_not_pay():
    def fn(q, k, v):
        return (q @ k).softmax(-1) @ v

    square = [torch.randn(2, 2, 16, 16, device=DEVICE, dtype=torch.half) for _ in "qkv"]
    assert "no faster kernel" in check(fn, square, {}).reasons("attention")
