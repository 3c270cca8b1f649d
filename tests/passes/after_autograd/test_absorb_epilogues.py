import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, EDGES, NODES, WIDTH, Traced, assert_same, check, graph, index, rand
from support.networks import Network
from torch.utils.checkpoint import checkpoint

from meshfuse.graph.arguments import argument

pytestmark = pytest.mark.usefixtures("separate_layers")


def edge_sized(nodes):
    return [node for node in nodes if EDGES in node.all_input_nodes[0].meta["val"].shape]


@pytest.mark.parametrize("batch", [(), (2,)])
def test_backward_makes_no_pass_of_its_own_to_add_or_sum(batch):
    arguments = rand(*batch, NODES, WIDTH), rand(*batch, EDGES, WIDTH), index(), index()
    backend = check(Network(2), arguments)
    assert not backend.calls("add")
    assert not backend.calls("sum")
    blocks = [block for node in backend.calls("cat") for block in node.all_input_nodes]
    assert {block.target for block in blocks if block.op != "placeholder"} == {
        torch.ops.aten.mm.default,
        torch.ops.meshfuse.without_ungathered.default,
    }
    # A node's gradient: the node network's share and both projections', in one product.
    assert max(len(node.args[0]) for node in backend.calls("matmul_forward")) == 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_under_autocast_only_the_first_edges_are_cast_on_their_own(mode):
    def fn(network, *arguments):
        with mode():
            return network(*arguments)

    backend = check(
        fn, (Network(3), *graph()), context=lambda: torch.autocast(DEVICE, torch.half), eps=1e-3
    )
    casts = edge_sized(backend.calls("convert_element_type"))
    assert len(casts + edge_sized(backend.calls("opaque_copy"))) == 1
    read = filter(None, (argument(node, "grad_sums") for node in backend.calls("norm_backward")))
    assert all(grad.meta["val"].dtype == torch.half for grad in read)


def test_a_sum_over_other_axes_is_not_the_kernels():
    def fn(y, per_row, per_batch):
        return y + F.layer_norm(y + per_row + per_batch, (WIDTH,))

    check(fn, (rand(2, EDGES, WIDTH), rand(EDGES, WIDTH), rand(2, EDGES, 1)))


@pytest.mark.parametrize(("batch", "sums"), [(1, 0), (2, 1)])
def test_a_batch_of_one_is_not_summed(batch, sums):
    def fn(y, scale):
        return F.layer_norm(y, (WIDTH,)).expand(batch, EDGES, WIDTH) * scale

    backend = check(fn, (rand(EDGES, WIDTH), rand(batch, 1, 1, grad=False)))
    assert len(backend.calls("sum")) == sums


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_recomputed_activation_is_written_once(recomputed):
    def mlp(x, w, v):
        return F.linear(F.silu(F.linear(x, w)), v)

    def fn(*operands):
        return checkpoint(mlp, *operands, use_reentrant=False) if recomputed else mlp(*operands)

    backend = check(fn, (rand(EDGES, WIDTH), rand(24, WIDTH), rand(16, 24)))
    [call] = backend.calls("matmul_backward")
    assert argument(call, "recompute") is not recomputed


def test_a_recomputed_activation_alone_needs_no_product():
    def fn(x, w, v):
        return checkpoint(lambda: F.linear(F.silu(F.linear(x, w)), v), use_reentrant=False)

    frozen = rand(EDGES, WIDTH, grad=False), rand(24, WIDTH, grad=False)
    assert not check(fn, (*frozen, rand(16, 24))).calls("matmul_backward")


def test_widths_that_vary_are_not_baked_in():
    def fn(x, skip, w, v):
        return skip + F.linear(F.silu(F.linear(x, w)), v)

    compiled = torch.compile(fn, backend=Traced(), dynamic=True)
    for width in (16, 8):
        arguments = rand(EDGES, WIDTH), rand(EDGES, width), rand(24, WIDTH), rand(width, 24)
        assert_same(fn, arguments, lambda _: compiled)


def test_two_casts_stay_two_tensors():
    def fn(y):
        m = y + F.layer_norm(y, (WIDTH,))
        return m.half(), m.half()

    first, second = torch.compile(fn, backend=Traced())(rand(EDGES, WIDTH, grad=False))
    assert first.data_ptr() != second.data_ptr()


def test_other_graphs_are_not_touched():
    backend = check(lambda x, w: x + (x @ w).sin(), (rand(EDGES, WIDTH), rand(WIDTH, WIDTH)))
    assert not backend.calls("matmul_forward")
