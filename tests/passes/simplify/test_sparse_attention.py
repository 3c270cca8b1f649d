import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    FORCE,
    Traced,
    assert_same,
    check,
    compile_for_real,
    evaluate,
    rand,
)
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse.ops.mask_plan import MaskPlan, mask_plan
from meshfuse.passes import profit

QUERIES, KEYS, SIZE = 70, 150, 16


def sdpa(*arguments, **keywords):
    """Flat, since under any compiler the call's strides can differ from eager's."""
    return F.scaled_dot_product_attention(*arguments, **keywords).flatten()


def sparse_mask(*leading, queries=QUERIES, keys=KEYS, seen=40):
    """Each query sees a few keys, which lie among `seen`, so that the tiles' lists are short."""
    mask = torch.zeros(*leading, queries, keys, dtype=torch.bool)
    chosen = torch.randperm(keys)[:seen]
    mask[..., chosen] = torch.rand(*leading, queries, seen) < 0.2
    mask[..., chosen[0]] = True
    return mask.to(DEVICE)


def operands(*leading, size=SIZE, **kwargs):
    return [rand(*leading, rows, size, **kwargs) for rows in (QUERIES, KEYS, KEYS)]


def as_bias(mask, dtype=torch.float32):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)


@pytest.fixture
def dense_calls(monkeypatch):
    """Counts the calls that a plan has left to PyTorch's kernels."""
    from meshfuse import internals

    calls, run = [], internals.dense_attention
    monkeypatch.setattr(internals, "dense_attention", lambda *a: calls.append(1) or run(*a))
    return calls


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_boolean_mask(dtype, dense_calls):
    backend = check(sdpa, [*operands(1, 2, size=24, dtype=dtype), sparse_mask()])
    assert backend.applied == {"attention": 1}
    assert not dense_calls


def filled(q, k, v, mask):
    return (q @ k.mT / 4).masked_fill(~mask, -math.inf).softmax(-1) @ v


def chosen(q, k, v, mask):
    scores = torch.einsum("hqd,hkd->hqk", q, k)
    weights = (torch.where(mask, scores, float("-inf")) * 0.25).softmax(2)
    return torch.einsum("hkd,hqk->qhd", v, weights)


def added(q, k, v, mask):
    return torch.softmax((q * 0.25) @ k.transpose(-2, -1) + as_bias(mask, q.dtype)[None], -1) @ v


def zeroed(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1).nan_to_num() @ v


def biased(q, k, v, mask):
    return sdpa(q, k, v, attn_mask=torch.where(mask, 0.0, -math.inf).to(q.dtype), scale=0.1)


def cleared(q, k, v, mask):
    return sdpa(q, k, v, q.new_full(mask.shape, -math.inf).masked_fill(mask, 0))


SPELLINGS = [filled, chosen, added, zeroed, biased, cleared]


@pytest.mark.parametrize("fn", SPELLINGS)
def test_spellings_and_a_query_that_sees_nothing(fn, dense_calls):
    given = [*operands(1), sparse_mask()]
    backend = check(fn, given)
    assert backend.applied == {"attention": 1}
    assert not backend.calls("bmm")
    assert all(call.args[3] is None for call in backend.calls("attention_forward"))  # no bias
    given[3][5] = False
    ours = evaluate(fn, given, lambda fn: torch.compile(fn, backend=Traced()))
    torch.testing.assert_close(ours, evaluate(fn, given), equal_nan=True, atol=1e-4, rtol=1e-4)
    assert not dense_calls


@pytest.mark.parametrize("fn", [sdpa, added])
def test_each_call_looks_at_its_own_mask(fn, dense_calls):
    backend, mask = Traced(), sparse_mask()
    for is_dense in (False, True):
        mask |= is_dense & (torch.rand(mask.shape, device=DEVICE) < 0.9)
        assert_same(fn, [*operands(1, 1), mask], lambda fn: torch.compile(fn, backend=backend))
        assert len(dense_calls) == is_dense
    assert len(backend.rewritten) == 1


def test_few_pairs_are_dense_too_if_every_tile_sees_most_keys(dense_calls):
    mask = torch.rand(QUERIES, KEYS, device=DEVICE) < 0.2
    check(sdpa, [*operands(1, 1), mask])
    assert dense_calls


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_binary", [True, False])
def test_a_bias_from_the_caller_is_sparse_only_if_it_is_0_and_minus_infinity(
    is_binary, dtype, dense_calls
):
    bias = as_bias(sparse_mask(), dtype)
    bias[3] += 0 if is_binary else torch.randn(KEYS, device=DEVICE)
    assert check(sdpa, [*operands(1, 1, dtype=dtype), bias]).applied == {"attention": 1}
    assert bool(dense_calls) != is_binary


@pytest.mark.parametrize("leading", [(2, 1), (1, 2)])
def test_a_mask_for_each_member_or_head_with_shared_keys_and_dynamic_sizes(leading):
    q, (_, k, v) = operands(2, 2, grad=False)[0], operands(2, 1, grad=False)
    fn = lambda *given: sdpa(*given, enable_gqa=True)  # noqa: E731
    assert check(fn, [q, k, v, sparse_mask(*leading)], dynamic=True).applied == {"attention": 1}


def band(blocks):
    padding = torch.zeros_like(blocks[:, :1])
    padded = torch.cat([padding, blocks, padding], 1)
    return torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], 3)


def banded(q, k, v, mask):
    wide = torch.promote_types(q.dtype, torch.float32)
    given = (t.flatten(0, 1).to(wide) for t in (q, band(k), band(v)))
    return sdpa(*given, mask).to(q.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_band_is_read_from_its_table_and_widened_operands_as_they_were(dtype):
    blocks = [rand(1, 2, 1, 30, SIZE, dtype=dtype) for _ in "qkv"]
    backend = check(banded, [*blocks, sparse_mask(2, 1, queries=30, keys=90)])
    [forward] = backend.calls("attention_forward")
    assert {operand.meta["val"].dtype for operand in forward.args[:3]} == {dtype}
    assert forward.args[1].meta["val"].numel() == blocks[1].numel()
    assert not [c for c in backend.calls("cat") if c.meta["val"].is_floating_point()]


def test_a_band_is_not_reported_as_left():
    given = [*(rand(1, 2, 1, 30, SIZE) for _ in "qkv"), sparse_mask(2, 1, queries=30, keys=90)]
    left = meshfuse.explain(banded, given, options=FORCE).left
    assert left
    assert "cat" not in [each.written_by for each in left]


def test_a_band_under_a_dense_mask(dense_calls):
    mask = torch.rand(2, 1, 30, 90, device=DEVICE) < 0.9
    check(banded, [*(rand(1, 2, 1, 30, SIZE) for _ in "qkv"), mask])
    assert dense_calls


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_widened_result_that_stays_wide_keeps_float32s_accuracy(dtype):
    def fn(q, k, v, mask):
        wide = torch.promote_types(q.dtype, torch.float32)
        return sdpa(*(t.to(wide)[None] for t in (q, k, v)), mask)

    given = [*operands(1, dtype=dtype, grad=False), sparse_mask()]
    backend = check(fn, given, eps=torch.finfo(torch.float32).eps)
    assert backend.calls("attention_forward")[0].args[0].meta["val"].dtype == dtype


@pytest.mark.parametrize("checkpointed", [False, True])
def test_layers_share_a_plan(checkpointed):
    def fn(q, k, v, mask):
        for _ in range(2):
            q = (
                checkpoint(filled, q, k, v, mask, use_reentrant=False)
                if checkpointed
                else filled(q, k, v, mask)
            )
        return q

    backend = check(fn, [*operands(), sparse_mask()])
    assert len(backend.calls("list_mask")) == len(backend.calls("list_transposed")) == 1


def test_layers_that_each_make_their_bias_repay_a_plan_together(monkeypatch):
    def fn(q, k, v, hidden, layers):
        for _ in range(layers):
            bias = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -math.inf)
            q = F.scaled_dot_product_attention(q, k, v, bias)
        return q.flatten()

    seconds = 2 * QUERIES * KEYS * SIZE / profit.ATTENTION_RATE
    monkeypatch.setattr(profit, "MASKED_ATTENTION_MIN_SECONDS", 0)
    monkeypatch.setattr(profit, "MASK_WAIT_MIN_SECONDS", 0)
    monkeypatch.setattr(profit, "MASK_PLAN_MIN_SECONDS", 1.5 * seconds)
    given = [*operands(1, 1, grad=False), ~sparse_mask()]
    assert "too small" in check(fn, [*given, 1], {}).reasons("attention")
    assert check(fn, [*given, 2], {}).applied["attention"] == 2


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_result_has_the_strides_that_it_has_without_the_rule(dtype):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask)

    _, k, v = operands(1, 2, dtype=dtype, grad=False)
    given = rand(1, QUERIES, 2, SIZE, dtype=dtype, grad=False), k, v, sparse_mask()
    ours, plain = (torch.compile(fn, backend=Traced(rules=on))(*given) for on in (True, False))
    torch.testing.assert_close(ours, plain, check_stride=True, atol=2e-3, rtol=0)


def test_a_query_with_one_key_has_no_gradient():
    mask = F.one_hot(torch.randint(9, (QUERIES,)), KEYS).to(DEVICE, torch.bool)
    *_, (of_q, of_k, _) = evaluate(
        filled, [*operands(), mask], lambda fn: torch.compile(fn, backend=Traced())
    )
    assert not of_q.any()
    assert not of_k.any()


def test_inductor_builds_it():
    assert_same(filled, [*operands(1), sparse_mask()], compile_for_real)


def test_a_band_whose_mask_and_addresses_inductor_pads():
    """On a GPU it aligns the strides of any large tensor that it computes."""
    padding = {"disable_padding_cpu": False, "padding_stride_threshold": 16}
    blocks = [rand(1, 2, 1, 30, SIZE) for _ in "qkv"]
    given = [*blocks, sparse_mask(2, 1, queries=30, keys=90, seen=20)]
    assert_same(banded, given, lambda fn: compile_for_real(fn, options=FORCE | padding))


def finite_places(fn, given, cotangent):
    given = [each.clone().requires_grad_(each.is_floating_point()) for each in given]
    out = fn(*given)
    grads = torch.autograd.grad(out, given[:3], cotangent.to(out).view_as(out))
    return [each.isfinite() for each in (out, *grads)]


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN|overflow):RuntimeWarning")
@pytest.mark.parametrize("fn", [sdpa, added, filled, banded])
def test_nan_and_infinity_reach_what_they_reach_in_eager(fn):
    """In float64, since PyTorch's float32 kernel for a GPU turns an infinite key into NaN."""
    is_banded, compiled = fn is banded, torch.compile(fn, backend=Traced())
    mask = sparse_mask(queries=20, keys=60 if is_banded else 70, seen=12)
    shapes = [(1, 2, 1, 20)] * 4 if is_banded else [(1, 2, rows) for rows in (20, 70, 70, 20)]
    seen, unseen = (int(flags.nonzero()[0]) % 20 for flags in (mask.any(0), ~mask.any(0)))
    mask[:, unseen::20] = False
    mask[:, unseen + 1] |= ~mask.any(1)
    for operand, row, value in [
        (0, 3, math.nan),
        (1, unseen, math.nan),
        (1, unseen, math.inf),  # harmless to the queries that make it -inf
        (1, seen, -math.inf),
        (2, unseen, math.inf),
        (3, 3, math.inf),  # in the result's gradient
    ]:
        given = [rand(*shape, SIZE, grad=False) for shape in shapes]
        given[operand][0, 1, ..., row, 5] = value
        ours = finite_places(compiled, [*given[:3], mask], given[3])
        eager = finite_places(fn, [*(each.double() for each in given[:3]), mask], given[3])
        assert not all(each.all() for each in eager)
        torch.testing.assert_close(
            ours, eager, msg=lambda text, at=(operand, value): f"{at} {text}"
        )


def test_a_mask_that_replaces_scores_keeps_a_masked_nan_out_even_if_it_is_dense():
    q, k, v = operands(grad=False)
    mask = (torch.arange(KEYS, device=DEVICE) != 7).repeat(QUERIES, 1)
    k[7] = math.nan
    with warnings.catch_warnings(action="ignore"):
        ours = torch.compile(filled, backend=Traced())(q, k, v, mask)
    torch.testing.assert_close(ours, filled(q, k, v, mask))


def test_queries_in_no_order_are_sorted_into_patches():
    places = torch.rand(512, device=DEVICE)
    mask = (places[:, None] - places.sort().values).abs() < 0.02
    plan = MaskPlan.read(mask_plan(mask, None, [], 1.0, False))
    assert plan.by_query.order.flatten().sort().values.tolist() == list(range(512))
    assert plan.by_query.counts.float().mean() < 0.4 * 512  # nearly all, in their own order


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -1e9).softmax(-1) @ v, "finite number"),
        (lambda q, k, v, m: sdpa(q, k, v, as_bias(m) + m * 0.5), "not visibly"),
        (lambda q, k, v, m: sdpa(q, k, v, (q @ k.mT).tanh()), "needs a gradient"),
        (lambda q, k, v, m: sdpa(q[..., :12], k[..., :12], v[..., :12], m), "multiple of 8"),
        (lambda q, k, v, m: sdpa(q, k, v, m, dropout_p=0.5), "dropout"),
    ],
)
def test_near_misses(fn, reason):
    torch.compile(fn, backend=(backend := Traced()))(*operands(1, 1), sparse_mask())
    assert not backend.calls("attention_forward")
    assert reason in backend.reasons("attention")


def test_small_attention_and_padding_masks_are_left_to_pytorch():
    assert "too small" in check(sdpa, [*operands(1, 1), sparse_mask()], {}).reasons("attention")
    padding = sparse_mask(1, 1)[:, :, :1].expand(-1, -1, QUERIES, -1)
    assert not check(sdpa, [*operands(1, 1), padding], FORCE).applied


@pytest.mark.parametrize(
    ("fn", "points", "is_taken"), [(sdpa, 8192, False), (sdpa, 12_288, True), (filled, 8192, True)]
)
def test_the_host_waits_only_for_layers_that_outlast_their_launches(fn, points, is_taken):
    def layers(x, mask):
        for _ in range(12):
            x = fn(x, x, x, mask).view_as(x)
        return x

    x = torch.empty(1, 8, points, 64, dtype=torch.half, device="meta")
    report = meshfuse.explain(layers, [x, x.new_empty(points, points, dtype=torch.bool)])
    assert ("lets through" in " ".join(str(report).split())) == is_taken
