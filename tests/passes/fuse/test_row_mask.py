import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, FORCE, Traced, check, rand

attend = F.scaled_dot_product_attention


def heads(dtype=torch.float32):
    return [rand(2, length, 4, 16, dtype=dtype) for length in (9, 7, 7)]


def by_head(tensor):
    """A CPU's kernel takes the mask as it is, and its result has the strides of the queries."""
    return tensor.transpose(1, 2) if tensor.is_cuda else tensor.transpose(1, 2).contiguous()


def some_rows():
    return (torch.arange(18, device=DEVICE) % 4 > 0).view(2, 1, 9, 1)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dropped_rows_are_zero_and_the_strides_stay(dtype, by_name, dynamic):
    def fn(q, k, v, keep):
        operands, mask = [by_head(t) for t in (q, k, v)], keep.expand(2, 1, 9, 7)
        out = attend(*operands, attn_mask=mask) if by_name else attend(*operands, mask)
        return out, out.view(8, -1).relu()

    backend = check(fn, (*heads(dtype), some_rows()), dynamic=dynamic)
    assert backend.applied["attention"] == 1
    assert not backend.calls("bmm")


@pytest.mark.parametrize(
    "mask",
    [
        lambda keep: keep.float().expand(2, 1, 9, 7),
        lambda keep: keep[:, :, 1:8].mT.expand(2, 1, 9, 7),
        lambda keep: None,
    ],
    ids=["numbers", "by key", "none"],
)
def test_other_masks_stay(mask):
    def fn(q, k, v, keep):
        return attend(*(by_head(t) for t in (q, k, v)), mask(keep))

    assert "attention" not in check(fn, (*heads(), some_rows())).applied


@pytest.mark.parametrize(("options", "reason"), [({}, "half precision"), (FORCE, "same dropout")])
def test_float32_and_repeated_dropout_are_declined(options, reason):
    def fn(q, k, v, keep):
        operands, mask = [by_head(t) for t in (q, k, v)], keep.expand(2, 1, 9, 7)
        return [attend(*operands, mask, dropout_p=share) * 2 for share in (0.5, 0.5, 0.0)]

    backend = Traced(options)
    first, second, _ = torch.compile(fn, backend=backend)(*heads(), some_rows())
    assert not torch.equal(first, second)
    assert reason in backend.reasons("attention")


def test_attention_may_end_the_graph_and_its_mask_change_before_backward():
    def fn(q, k, v, keep):
        return attend(q, k, v, keep.expand(2, 1, 9, 7))

    operands, backend, grads = [by_head(t).detach().requires_grad_() for t in heads()], Traced(), []
    for variant in (fn, torch.compile(fn, backend=backend)):
        out = variant(*operands, keep := some_rows())
        keep.zero_()
        grads.append(torch.autograd.grad(out.sin().sum(), operands))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert backend.applied["attention"] == 1
