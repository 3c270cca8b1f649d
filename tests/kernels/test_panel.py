"""The matmul kernels that hold a panel of their weight. Gluon runs only on a GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, check, graph, index, rand
from support.networks import Network

from meshfuse.kernels.matmul.epilogue import epilogue_matmul
from meshfuse.kernels.norm.forward import Outputs
from meshfuse.kernels.runtime import launch
from meshfuse.ops.activations import ACTIVATIONS, GRADIENTS

pytestmark = pytest.mark.skipif(not launch.has_gluon(), reason="needs Gluon and a Hopper GPU")

TABLE_ROWS = 50
# A ring has 8 or 12 slots. With few teams, 2,000 rows go round it many times.
CASES = {
    "two tables": {"depths": [512], "width": 512, "gathers": 2, "activation": "silu"},
    "ragged": {"depths": [328], "width": 328, "gathers": 1, "addends": 1, "activation": "gelu"},
    "one step, one row": {"depths": [8], "width": 136, "rows": 1, "activation": "relu"},
    "three tables": {"depths": [448, 24], "width": 256, "gathers": 3},
    "the longest ring": {"depths": [480], "width": 384, "activation": "gelu_tanh"},
    "backward": {"depths": [200], "width": 328, "activation": "gelu", "backward": True},
    "idle warps": {
        "depths": [512],
        "width": 128,
        "activation": "silu",
        "backward": True,
        "rows": 70,
    },
    "gradients": {"depths": [72, 128, 64, 8], "width": 264, "addends": 1, "is_widened": True},
}


@pytest.fixture
def launches(monkeypatch, separate_layers):
    """Two teams take any number of rows. Lists the results that the kernel has filled."""
    from meshfuse.kernels.matmul import panel

    calls, run = [], panel.panel_matmul
    monkeypatch.setattr(panel, "MIN_TILES", 0)
    monkeypatch.setattr(panel, "MIN_WIDTH", 0)
    monkeypatch.setattr(panel, "teams_for", lambda out: 2)
    monkeypatch.setattr(panel, "panel_matmul", lambda *a: calls.append(run(*a) or a[2]))
    return calls


def multiply(
    dtype,
    depths,
    width,
    rows=2001,
    gathers=0,
    addends=0,
    activation=None,
    backward=False,
    is_widened=False,
):
    """Pairs of what the kernel wrote and what it should have, in float64."""
    new = partial(rand, dtype=dtype, grad=False)
    inputs = [new(rows, depth + 8)[:, 8:] for depth in depths]
    whole = new(sum(depths) + 1, width, scale=sum(depths) ** -0.5).T
    whole = whole if backward or is_widened else whole.contiguous()  # whose rows are misaligned
    weights = whole[:, 1:].split(depths, 1)
    tables = [new(TABLE_ROWS, width, dtype=torch.float32) for _ in range(gathers)]
    indices = [index(TABLE_ROWS, rows, torch.int32) for _ in tables]
    dense = [new(rows, width) for _ in range(addends)]
    # Each result is followed by a row that must stay as it is.
    kind = torch.float32 if is_widened else dtype
    out, side = (torch.full((rows + 1, width), torch.nan, dtype=kind, device=DEVICE) for _ in "ab")

    exact = torch.cat(inputs, 1).double() @ whole[:, 1:].double().T
    exact += sum(t[i].double() for t, i in zip(tables, indices, strict=True))
    exact += sum(addend.double() for addend in dense)
    run = partial(epilogue_matmul, inputs, weights, out[:-1], activation=activation)
    if backward:
        saved, sums = new(rows, width), new(width)
        run(saved=saved, side=side[:-1], column_sums=sums)
        exact = GRADIENTS[activation](exact, saved.double())
        pairs = [(side[:-1], ACTIVATIONS[activation](saved.double())), (sums, exact.sum(0))]
    else:
        bias, kept = new(width), side[:-1] if activation else None
        run(bias=bias, addends=tables + dense, indices=indices, side=kept)
        exact += bias
        pairs = [(kept, exact)] if activation else []
        exact = ACTIVATIONS[activation](exact) if activation else exact
    assert out[-1].isnan().all()
    assert side[-1].isnan().all()
    return [(out[:-1], exact), *pairs]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_element_is_rounded_once(launches, dtype, name):
    for result, exact in multiply(dtype, **CASES[name]):
        rounding, summing = torch.finfo(result.dtype).eps / 2, 1e-5 * exact.abs().max().item()
        torch.testing.assert_close(result.double(), exact, rtol=rounding, atol=summing)
    assert len(launches) == 1


def test_a_network_trains(launches):
    network = Network(2, torch.bfloat16, width=136, hidden=136)
    check(network, graph(300, 2001, 136, dtype=torch.bfloat16))
    assert {len(out) for out in launches} == {300, 2001}


def test_tables_that_cancel_stay_in_float32(launches):
    def layer(x, e, senders, receivers, w, v):
        joined = torch.cat([e, x[senders], x[receivers]], -1)
        return F.silu(F.linear(joined, torch.cat([v, w, -w], 1)))

    x, e, *ends = graph(300, 2001, 128, dtype=torch.half, grad=False)
    w, v = rand(2, 128, 128, dtype=torch.half, scale=0.1, grad=False)
    check(layer, (x + 100, e, *ends, w, v))
    assert launches


def test_what_it_cannot_take_goes_to_the_other_kernels(launches):
    new = partial(rand, dtype=torch.half, grad=False)
    for x in (new(70, 520), new(70, 72)[:, 4:68]):  # too deep, and misaligned
        w, out = new(128, x.shape[1], scale=0.1), new(70, 128)
        epilogue_matmul([x], [w], out, activation="relu")
        torch.testing.assert_close(
            out, (x.double() @ w.double().T).relu().half(), rtol=1e-3, atol=1e-4
        )
    assert not launches


NORMS = {
    "plain": {"depth": 512, "width": 512},
    "ragged": {"depth": 72, "width": 328},
    "one panel, one row": {"depth": 8, "width": 24, "rows": 1},
    "five panels": {"depth": 200, "width": 520},
    "RMSNorm": {"depth": 512, "width": 1024, "centre": False},
    "autocast": {"depth": 256, "width": 256, "is_widened": True},
    "a large mean": {"depth": 64, "width": 392, "mean": 300},
}


def normalise(dtype, depth, width, rows=2001, centre=True, is_widened=False, mean=0):
    """The outputs, each with one more row that was NaN; and the operands."""
    from meshfuse.kernels.matmul.panel_norm import panel_norm

    new, kind = partial(rand, dtype=dtype, grad=False), torch.float32 if is_widened else dtype
    x, w, bias = new(rows, depth), new(width, depth, scale=depth**-0.5), new(width) + mean
    x[7:8, 3] = torch.nan  # which must stay in its row, and must not pass for an empty mailbox
    after = new(width, dtype=kind), new(width, dtype=kind), new(rows, width + 8, dtype=kind)[:, 8:]
    shapes = (width, kind), (width, dtype), (2, torch.float32), (width, dtype)
    whole = [torch.full((rows + 1, n), torch.nan, dtype=t, device=DEVICE) for n, t in shapes]
    out, copy, statistics, pre = (each[:-1] for each in whole)
    panel_norm(Outputs(out, copy, None, statistics, pre), x, w, bias, *after, 1e-5, centre)
    return whole, (x, w, bias, *after)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_team_normalises_whole_rows(launches, dtype, name):
    whole, operands = normalise(dtype, **NORMS[name])
    assert all(each[-1].isnan().all() for each in whole)
    x, w, bias, scale, shift, residual = (operand.double() for operand in operands)
    rows = whole[-1][:-1].double()  # the norm is of the rounded rows
    mean = rows.mean(1, keepdim=True) if NORMS[name].get("centre", True) else rows.new_zeros(1, 1)
    rstd = ((rows - mean).square().mean(1, keepdim=True) + 1e-5).rsqrt()
    out = (rows - mean) * rstd * scale + shift + residual
    statistics = torch.cat([mean.expand_as(rstd), rstd], 1)
    for result, exact in zip(whole, (out, out, statistics, x @ w.T + bias), strict=True):
        close = {"rtol": max(torch.finfo(result.dtype).eps / 2, 1e-6), "atol": 3e-4}
        torch.testing.assert_close(result[:-1].double(), exact, **close, equal_nan=True)
