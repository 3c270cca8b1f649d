"""`explain` on `meta` tensors."""

import pytest
import torch
import torch.nn.functional as F
from support import graph
from support.networks import Network

import meshfuse
from meshfuse.kernels.runtime.limits import why_no_kernels


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def network(nodes, device="meta"):
    with torch.device(device):
        model = Network(device=device, width=256, hidden=256)
        return model, graph(nodes, 6 * nodes, 256, device)


def explained(nodes, device="meta"):
    model, arguments = network(nodes, device)
    with torch.autocast(device.replace("meta", "cpu"), torch.bfloat16):
        return meshfuse.explain(model, arguments)


def test_it_decides_as_for_a_gpu_at_any_size():
    large, small = explained(10**8), explained(1000)
    assert large.applied.items() >= {"split_linear": 1, "affine": 2, "segment_sum": 1}.items()
    assert large.left[0].bytes == 6 * 10**8 * 256 * 4
    assert any("too small to repay the launches" in each.reason for each in small.declined)
    assert "cpu_bounds" not in str(small)
    assert why_no_kernels(torch.device("meta"), torch.float32)


@pytest.mark.gpu
def test_the_report_is_that_of_a_real_gpu():
    assert str(explained(50_000)) == str(explained(50_000, "cuda"))


def test_autocast_has_the_dtypes_of_cuda_and_only_meanwhile():
    def fn(x, w):
        y = F.linear(x, w)
        return F.layer_norm(y, [8]), y.softmax(0), y.tanh()

    with torch.autocast("cpu", torch.float16):
        left = meshfuse.explain(fn, (empty(32).view(4, 8), empty(8, 8))).left
        assert fn(torch.ones(4, 8), torch.ones(8, 8))[1].dtype == torch.float16
    dtypes = {each.written_by: each.dtype for each in left if each.read_by == "the caller"}
    assert (dtypes["softmax"], dtypes["tanh"]) == (torch.float32, torch.float16)


def test_sizes_pass_from_graph_to_graph():
    def doubled(x):
        y = torch.cat([x, x])
        torch._dynamo.graph_break()
        return y.add_(1)

    def fn(x, mask):
        for _ in range(3):  # from the second turn on, the graphs have symbolic sizes
            x = doubled(x)
            lengths.append(len(x))
        return x

    def selected(x, mask):
        kept = x[mask]
        torch._dynamo.graph_break()
        return fn(kept, mask)

    lengths = []
    meshfuse.explain(selected, (empty(5, 2).requires_grad_(), empty(5, dtype=torch.bool)))
    assert lengths == [10, 20, 40]


def test_reading_a_value_is_explained():
    with pytest.raises(RuntimeError, match="needs real tensors"):
        meshfuse.explain(lambda x: x.sin() if x.sum() > 0 else x, (empty(3),))
