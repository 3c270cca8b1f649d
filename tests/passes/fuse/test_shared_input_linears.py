import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, EDGES, WIDTH, Traced, check, rand, weight

import meshfuse
from meshfuse.compiler.pipeline import rewrite

pytestmark = pytest.mark.usefixtures("separate_layers")


def three(dtype=torch.float32, width=48, depth=WIDTH):
    weights = [weight(width, depth, dtype=dtype) for _ in "qkv"]
    return rand(2, EDGES, depth, dtype=dtype), *weights, *(rand(width, dtype=dtype) for _ in "qkv")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "depth"), [(48, WIDTH), (136, 200)])
def test_query_key_and_value_are_one_product_each_way(dtype, width, depth):
    def fn(x, wq, wk, wv, bq, bk, bv):
        q = F.linear(x, wq, bq).view(-1).mul_(2)
        return q, F.linear(x, wk, bk), F.linear(x, wv, bv).sin()

    backend = check(fn, three(dtype, width, depth))
    assert "merged 3 linears of one input" in str(backend.report)
    assert len(backend.calls("shared_input_matmuls")) == 1
    assert not backend.calls("cat")
    if dtype != torch.float32:
        assert [len(call.args[0]) for call in backend.calls("matmul_forward")] == [3]


def test_more_than_a_kernel_takes_and_unlike_strides():
    def fn(x, wq, wk, wv, *_):
        return [x @ w for w in (wq.T, wk.T.contiguous(), wv.T, wq.T * 2, wk.T * 3, wv.T * 4)]

    assert (
        check(fn, three(), {"meshfuse.force": True, "meshfuse.disable": ["matmul"]}).applied[
            "affine"
        ]
        == 2
    )


@pytest.mark.parametrize(
    "second",
    [
        lambda x, w, b: F.linear(x, w),
        lambda x, w, b: F.linear(x, w[:16], b[:16]),
        torch.no_grad()(lambda x, w, b: F.linear(x, w, b)),
        lambda x, w, b: F.linear(x, w.detach(), b.detach()),
    ],
    ids=["no bias", "narrower", "no_grad", "frozen"],
)
def test_unlike_linears_stay_apart(second):
    def fn(x, wq, wk, wv, bq, bk, bv):
        x = x.detach()
        return F.linear(x, wq, bq), second(x, wk, bk)

    assert "affine" not in check(fn, three()).applied


def test_a_result_without_a_gradient_gives_its_weight_none():
    x, wq, wk, *_ = three()
    q, _ = torch.compile(lambda: (F.linear(x, wq), F.linear(x, wk).detach()), backend=Traced())()
    q.sum().backward()
    assert (wq.grad is None, wk.grad is None) == (False, True)


def test_a_write_in_between_declines():
    def fn(x, wq, wk, *_):
        q = F.linear(x, wq)
        x.mul_(2)
        return q, F.linear(x, wk)

    assert "may be written" in check(fn, [t.detach() for t in three()]).reasons("affine")


def test_autocast():
    def fn(x, wq, wk, *_):
        return F.linear(x, wq) * F.linear(x, wk)

    backend = check(fn, three(), context=lambda: torch.autocast(DEVICE, torch.half), eps=1e-3)
    assert backend.applied == {"affine": 1}


def test_deep_linears_are_left_to_the_library():
    x, w, v = (torch.empty(n, 2048, device=DEVICE, dtype=torch.half) for n in (72, 8, 8))
    report = meshfuse.explain(lambda x, w, v: (F.linear(x, w), F.linear(x, v)), (x, w, v))
    assert "cuBLAS is faster" in str(report)


@pytest.mark.parametrize(
    ("rows", "depth", "cuda_graphs", "merged"),
    [
        (1024, 768, True, True),
        (8192, 768, False, True),
        (8192, 768, True, False),
        (16384, 768, False, False),
        (65536, 32, False, False),  # bound by memory
        (64, 32768, False, False),
    ],
)
def test_larger_linears_merge_only_to_spare_the_host(rows, depth, cuda_graphs, merged):
    x, w, v = (torch.empty(n, depth, device=DEVICE, dtype=torch.half) for n in (rows, 768, 768))
    backend = Traced({"triton.cudagraphs": cuda_graphs})

    def rewrite_only(module, _):
        rewrite(module, backend.settings, backend.record)
        return lambda *_: (x, x)

    torch.compile(lambda: (F.linear(x, w), F.linear(x, v)), backend=rewrite_only)()
    assert ("affine" in backend.applied) == merged


def test_biases_that_are_added_afterwards():
    def fn(x, wq, wk, bq, bk):
        return bq + x @ wq, x @ wk + bk

    backend = check(fn, (rand(2, 20, 32), weight(32, 32), weight(32, 32), rand(32), rand(32)))
    assert backend.applied == {"affine": 1}
    assert "merged 2 linears of one input" in str(backend.report)
    assert not any("add" in node.name for node in backend.rewritten[0].graph.nodes)
