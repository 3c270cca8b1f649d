"""The rules together, on whole steps."""

import pytest
import torch
from support import DEVICE, DTYPES, EDGES, NODES, WIDTH, check, graph, index, rand
from support.networks import ACTIVATIONS, GATHERS, SUMS, Network
from torch import nn

pytestmark = pytest.mark.usefixtures("separate_layers")

ONE_STEP = {"split_linear": 1, "affine": 2, "norm": 2, "segment_sum": 1}


def fused(backend):
    return {rule: count for rule, count in backend.applied.items() if rule != "dedupe"}


def assert_no_edge_work_is_left(backend):
    for name in ("index_put", "scatter_add", "scatter_reduce", "index_add"):
        assert not backend.calls(name), name
    assert all(EDGES not in node.meta["val"].shape[:-1] for node in backend.calls("cat"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_two_steps_share_their_plans(dtype):
    backend = check(Network(2, dtype), graph(dtype=dtype))
    assert fused(backend) == {rule: 2 * count for rule, count in ONE_STEP.items()}
    assert len(backend.calls("flat_index")) == len(backend.calls("sort_index")) == 2
    assert_no_edge_work_is_left(backend)


STYLES = [
    *({"order": order} for order in ("esr", "sre", "res", "rs")),
    *({"gather": name} for name in GATHERS if name != "getitem"),
    *({"activation": name} for name in ACTIVATIONS if name != "silu"),
    *({"sum": name} for name in SUMS if name not in ("statement", "divide_by_count")),
    {"depth": 3},
    {"depth": 4, "activation": "relu"},
    {"bias": False},
    {"norm": nn.RMSNorm},
    {"residual": False},
    {"sums_residual": True},
    {"sums_residual": True, "sum": "mean"},
    {"hidden": 72},  # no multiple of a tile
    {"hidden": 19},  # no multiple of 8: the library's product
]


@pytest.mark.parametrize("style", STYLES, ids=lambda style: "-".join(map(str, style.values())))
def test_every_style_is_fused_whole(style):
    backend = check(Network(**style), graph())
    reads_only_nodes = style == {"order": "rs"}  # so its first layer is a message
    assert fused(backend) == ONE_STEP | ({"messages": 1, "affine": 1} if reads_only_nodes else {})
    assert_no_edge_work_is_left(backend)


def test_without_a_norm_the_sum_stands_alone():
    backend = check(Network(norm=None), graph())
    assert fused(backend) == {"split_linear": 1, "affine": 2, "segment_sum": 1}
    assert_no_edge_work_is_left(backend)


def test_one_linear_and_no_activation():
    assert fused(check(Network(depth=1), graph())) == ONE_STEP | {"affine": 1}


def test_a_mean_written_as_sum_over_count():
    backend = check(Network(sum="divide_by_count"), graph())
    assert fused(backend) == ONE_STEP
    assert "last axis" in backend.reasons("segment_sum")


@pytest.mark.parametrize("width", [1, 7, 24, 136])
def test_any_width(width):
    norm = nn.LayerNorm if width > 1 else None
    backend = check(Network(width=width, hidden=width, norm=norm), graph(width=width))
    assert backend.applied["affine"] == 2


def test_two_node_tables():
    x, e, _, receivers = graph()
    backend = check(Network(), (x, e, index(17), receivers, rand(17, WIDTH)))
    assert fused(backend) == ONE_STEP


@pytest.mark.parametrize(("batch", "dynamic"), [((1,), False), ((3,), True), ((2, 2), False)])
def test_leading_batch_axes(batch, dynamic):
    arguments = rand(*batch, NODES, WIDTH), rand(*batch, EDGES, WIDTH), index(), index()
    backend = check(Network(sum="mean", gather="index_select"), arguments, dynamic=dynamic)
    assert fused(backend) == ONE_STEP
    assert_no_edge_work_is_left(backend)


def test_a_batch_axis_after_the_nodes():
    def step(x, w, senders, receivers):
        m = nn.functional.layer_norm(nn.functional.linear(x[senders], w).relu(), (WIDTH,))
        return torch.zeros_like(x).index_add(0, receivers, m)

    arguments = rand(NODES, 3, WIDTH), rand(WIDTH, WIDTH), index(), index()
    backend = check(step, arguments, {"meshfuse.force": True, "meshfuse.disable": ["messages"]})
    assert fused(backend) == {"split_linear": 1, "norm": 1, "segment_sum": 2}


@pytest.mark.parametrize("edges", [0, 1, 129])
def test_few_edges_and_nodes_without_any(edges):
    x, e, senders, receivers = graph(edges=edges)
    check(Network(), (x, e, senders // 2, receivers // 2))


def test_a_hub_self_loops_repeated_edges_and_int32():
    x, e, senders, receivers = graph(edges=400)
    receivers[::2], senders[:150] = 3, 3
    assert fused(check(Network(), (x, e, senders.int(), receivers.int()))) == ONE_STEP


def test_checkpointed_steps_are_fused_and_their_plans_hoisted():
    backend = check(Network(2, checkpoint=True), graph())
    assert fused(backend) == {rule: 2 * count for rule, count in ONE_STEP.items()}
    assert len(backend.calls("sort_index")) == 2
    assert len(backend.calls("norm_forward")) > 4  # backward does recompute


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_sorts_by_receiver_only_and_keeps_nothing(mode):
    backend = check(Network(2), graph(grad=False), context=mode)
    assert len(backend.calls("sort_index")) == 1
    assert all(node.meta["val"][1] is None for node in backend.calls("matmul_forward"))
    assert all(node.meta["val"][3] is None for node in backend.calls("norm_forward"))


def test_backward_keeps_three_edge_tensors_a_step():
    backend = check(Network(2), graph())
    kept = [node.meta["val"] for node in backend.graphs[1].graph.find_nodes(op="placeholder")]
    assert sum(value.shape == (EDGES, WIDTH) for value in kept) == 2 * 3 + 1  # and one gradient


def test_frozen_weights_and_inputs():
    network = Network(2)
    network.steps[0].requires_grad_(False)
    assert check(network, graph(grad=False)).applied["affine"] == 4


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("style", [{}, {"checkpoint": True, "sums_residual": True}], ids=str)
def test_autocast(dtype, style):
    backend = check(
        Network(2, **style),
        graph(),
        context=lambda: torch.autocast(DEVICE, dtype),
        eps=torch.finfo(dtype).eps,
    )
    assert fused(backend) == {rule: 2 * count for rule, count in ONE_STEP.items()}


def test_float64_gets_the_algebra_only():
    backend = check(Network(dtype=torch.float64), graph(dtype=torch.float64))
    assert fused(backend) == {"split_linear": 1}
    assert all(
        "torch.float64" in backend.reasons(rule) for rule in ("affine", "norm", "segment_sum")
    )


def test_a_plain_cpu_gets_the_algebra_only(plain_cpu):
    backend = check(Network(2, device="cpu"), graph(device="cpu"))
    assert fused(backend) == {"split_linear": 2}
    assert "no kernels for the cpu" in backend.reasons("affine")
    assert len(backend.calls("checked_index")) == 2


@pytest.mark.parametrize("rule", ["dedupe", "split_linear", "affine", "norm", "segment_sum"])
def test_each_rule_can_be_disabled(rule):
    backend = check(Network(2), graph(4, 9), {"meshfuse.force": True, "meshfuse.disable": [rule]})
    assert len(backend.applied) == 4
    assert rule not in backend.applied


def test_graphs_in_aten_spelling():
    network, arguments = Network(sum="index_add"), graph(grad=False)
    exported = torch.export.export(network, arguments).module(check_guards=False)
    assert fused(check(exported, arguments)) == ONE_STEP
