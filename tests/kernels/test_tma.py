"""The product kernel for large matrices, made to take small ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, check, rand, weight
from torch.utils.checkpoint import checkpoint

from meshfuse.kernels.matmul import tma
from meshfuse.kernels.runtime import launch

pytestmark = pytest.mark.skipif(not launch.is_hopper(), reason="needs a Hopper GPU")


@pytest.fixture
def launches(monkeypatch, separate_layers):
    """Each launch's saved matrix."""
    calls, run = [], tma.tma_matmul
    monkeypatch.setattr(tma, "MIN_MULTIPLIES", 0)
    monkeypatch.setattr(tma, "MIN_DEPTH", 0)
    monkeypatch.setattr(tma, "tma_matmul", lambda *a: calls.append(run(*a) or a[5]))
    return calls


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("activation", "rows"), [(F.silu, 300), (F.relu, 131), (F.gelu, 7)])
def test_ragged_tiles_both_ways(launches, dtype, activation, rows):
    def mlp(x, w, b, v):
        return F.linear(activation(F.linear(x, w[:, 8:], b)), v)

    parameters = weight(136, 80, dtype=dtype), rand(136, dtype=dtype), weight(200, 136, dtype=dtype)
    check(partial(checkpoint, mlp, use_reentrant=False), (rand(rows, 72, dtype=dtype), *parameters))
    assert sum(saved is not None for saved in launches) == 1


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("width", "count"), [(3, 1), (227, 1), (259, 0)])
def test_an_odd_width_is_taken_while_it_is_narrow(launches, dtype, width, count):
    operands = rand(131, 72, dtype=dtype), weight(width, 72, dtype=dtype), rand(width, dtype=dtype)
    check(lambda x, w, b: F.linear(x, w, b).relu(), operands)
    assert len(launches) == count


def test_a_misaligned_input_takes_the_other_kernel(launches):
    x, w = rand(50, 72, dtype=torch.half, grad=False), weight(16, 64, dtype=torch.half, grad=False)
    for first, count in ((4, 0), (8, 1)):
        check(lambda x, w, at=first: F.linear(x[:, at : at + 64], w).relu(), (x, w))
        assert len(launches) == count


@pytest.mark.parametrize(("depths", "count"), [((72, 136), 1), ((64, 8), 1), ((16, 16, 16), 0)])
def test_a_second_input_goes_on_where_the_first_ends(launches, depths, count):
    inputs = [rand(131, depth, dtype=torch.half, grad=False) for depth in depths]
    w = weight(136, sum(depths), dtype=torch.half, grad=False)
    check(lambda w, *pieces: F.silu(F.linear(torch.cat(pieces, 1), w)), (w, *inputs))
    assert len(launches) == count
