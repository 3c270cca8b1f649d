"""What the report says besides the rules' edits: lines, causes, graph breaks and what was left."""

import inspect
import logging

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import DEVICE, EDGES, FORCE, NODES, WIDTH, graph, index, rand, weight
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse.diagnostics.report import Report
from meshfuse.graph.decisions import Decision, Record

UNFUSED = {"meshfuse.disable": ["split_linear", "affine", "messages", "segment_sum"]}


def line_of(fn, offset):
    return f"{__file__}:{inspect.getsourcelines(fn)[1] + offset}"


def layer(x, senders, receivers, w):
    joined = torch.cat([x[senders], x[receivers].sin()], -1)
    rows = F.linear(joined.view(-1, 2 * WIDTH), w).tanh()
    return x + torch.zeros_like(x).index_add_(0, receivers, rows)


def test_what_was_left_is_what_a_matmul_or_a_scatter_touches(tmp_path):
    def twice(x, *rest):
        return checkpoint(layer, layer(x, *rest), *rest, use_reentrant=False)

    arguments = rand(NODES, WIDTH), index(), index(), weight(WIDTH, 2 * WIDTH)
    report = meshfuse.explain(twice, arguments, options=UNFUSED)
    joined, product, total, *_ = report.left
    shape, size = (EDGES, 2 * WIDTH), 2 * EDGES * 2 * WIDTH * 4
    assert joined == (size, 2, shape, torch.float32, line_of(layer, 1), "cat", "linear")
    assert product[1:] == (2, (EDGES, WIDTH), torch.float32, line_of(layer, 2), "linear", "tanh")
    assert total[-2:] == ("index_add", "add")
    assert {"sin", "tanh", "index"}.isdisjoint(each.written_by for each in report.left)
    assert str(report).split("What was left")[1].splitlines()[2].startswith("20.0 KiB  2")
    report.save(tmp_path / "x.html")
    assert "<td>float32[40, 64]</td>" in (tmp_path / "x.html").read_text()


def test_a_fused_message_leaves_nothing_on_the_edges():
    def fn(x, e, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, (x[senders] * e).tanh())

    left = meshfuse.explain(fn, graph(), options=FORCE).left
    assert (left[0].shape, left[0].written_by) == ((NODES, WIDTH), "meshfuse::messages")


@torch.library.custom_op("elsewhere::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def test_other_libraries_operators_are_named():
    def fn(x):
        return doubled(doubled(x.sin()))

    report = meshfuse.explain(fn, (rand(3, grad=False),))
    assert report.opaque == [("elsewhere::doubled", 2, line_of(fn, 1))]
    assert ("sin", "elsewhere::doubled") in [each[-2:] for each in report.left]
    assert "elsewhere::doubled  2" in str(report)


@triton.jit
def set_to_one(x):
    tl.store(x, 1.0)


@pytest.mark.gpu
def test_so_are_their_triton_kernels():
    def fn(x):
        set_to_one[(1,)](y := x.sin())
        return y

    assert meshfuse.explain(fn, (rand(3, grad=False),)).opaque[0].name == "set_to_one"


def branching(x):
    return x.sin() if x.sum() > 0 else x.cos()


def test_each_break_has_its_line_its_reason_and_its_extent(capfd):
    def looping(x):
        for _ in range(2):
            x = x[x > 0]
        return x

    def fn(x):
        return looping(branching(x + 1)).exp()

    logger = logging.getLogger("torch._dynamo.symbolic_convert.__graph_breaks")
    level, report = logger.level, meshfuse.explain(fn, (rand(3),))
    branch, mask = report.breaks
    assert (branch.line, branch.uncompiled) == (line_of(branching, 1), "this line")
    assert (mask.line, mask.uncompiled) == (line_of(looping, 2), "its function")
    assert "branching" in branch.reason
    assert "nonzero" in mask.reason
    assert "Graph break" not in capfd.readouterr().err
    assert (logger.level, logger.filters) == (level, [])


def test_a_break_in_a_checkpoint_is_no_success():
    report = meshfuse.explain(lambda x: checkpoint(branching, x, use_reentrant=False), (rand(3),))
    [found] = report.breaks
    assert (found.line, found.uncompiled) == (line_of(branching, 1), "all of checkpoint")
    assert str(report).startswith("Nothing was compiled")
    assert "all of checkpoint  Data-dependent branching" in str(report)


def test_lines_are_the_users_and_not_pytorch_geometrics():
    conv = pytest.importorskip("torch_geometric.nn").ResGatedGraphConv(8, WIDTH).to(DEVICE)

    def fn(x, edges):
        return conv(x, edges)

    arguments = rand(NODES, 8), torch.stack([index(), index()])
    assert {each.line for each in meshfuse.explain(fn, arguments).left} == {line_of(fn, 1)}
    alone = meshfuse.explain(conv, arguments).left
    assert all("res_gated_graph_conv.py:" in each.line for each in alone)


def test_a_model_without_lines_of_its_own_names_its_submodules():
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Tanh(), nn.Linear(4, 8, device=DEVICE)))
    lines = [each.line for each in meshfuse.explain(model, (rand(3, 4),)).left]
    assert lines == ["1.1 (Linear)", "1.0 (Tanh)"]


def test_one_cause_is_one_row():
    declined = [
        Decision("norm", "a.py:1", "0.5 MiB is too small"),
        Decision("affine", "a.py:2", "1,000.0 MiB is too small"),
        Decision("affine", "a.py:2", "no kernels for float64"),
        Decision("affine", "a.py:3", "no kernels for float8"),
    ]
    _, small, *others, _ = str(Report(Record(declined=declined))).splitlines()
    assert small.split() == "norm, affine declined 2 a.py:1 and 1 more 0.5 MiB is too small".split()
    assert len(others) == 2
    transformed = meshfuse.explain(torch.vmap(lambda x: x.sin()), (rand(2, 3),))
    assert [each.rule for each in transformed.declined] == ["any"]
