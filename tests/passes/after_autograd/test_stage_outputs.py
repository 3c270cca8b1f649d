from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, EDGES, NODES, check, index, rand, weight
from torch import nn

HALF = torch.float16


def total(rows, receivers):
    return rows.new_zeros(NODES, rows.shape[-1]).index_add(0, receivers, rows)


def of_edges(backend, name):
    return [node for node in backend.calls(name) if EDGES in node.args[0].meta["val"].shape]


@pytest.mark.usefixtures("separate_layers")
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_walk_sums_the_gradient_of_a_filters_bias(dtype):
    def convolution(x, e, w, b, senders, receivers):
        return total(F.linear(e, w, b) * x[senders], receivers)

    rows = rand(NODES, 40, dtype=dtype), rand(EDGES, 48, dtype=dtype)
    parameters = weight(40, 48, dtype=dtype), rand(40, dtype=dtype)
    backend = check(convolution, [*rows, *parameters, index(), index()])
    assert backend.applied["messages"]
    assert not of_edges(backend, "sum")


def test_a_stage_of_tiles_sums_the_gradient_of_a_wide_layers_bias():
    def mlp(e, w, b, v):
        return F.linear(F.gelu(F.linear(e, w, b)), v).tanh()

    parameters = weight(72, 264, dtype=HALF), rand(72, dtype=HALF), weight(32, 72, dtype=HALF)
    backend = check(mlp, [rand(EDGES, 264, dtype=HALF), *parameters])
    assert backend.applied["dense_layers"]
    assert not of_edges(backend, "sum")


def test_a_walk_writes_a_tables_gradient_in_half_precision():
    def fn(x, w, senders, receivers):
        hidden = F.linear(torch.cat([x[senders], x[receivers]], 1), w)
        return total(hidden.tanh(), receivers)

    backend = check(fn, [rand(NODES, 32, dtype=HALF), weight(40, 64, dtype=HALF), index(), index()])
    assert backend.applied["messages"]
    casts = backend.calls("convert_element_type")
    assert not [cast for cast in casts if cast.meta["val"].shape == (NODES, 40)]


@pytest.mark.parametrize(("batch", "dtype"), [((), HALF), ((2,), torch.float32)])
def test_the_gradient_of_a_split_linears_bias_comes_from_a_tables(batch, dtype):
    def fn(x, w, b, senders, receivers):
        hidden = F.linear(torch.cat([x[..., senders, :], x[..., receivers, :]], -1), w, b).tanh()
        return hidden.new_zeros(*batch, NODES, 40).index_add(-2, receivers, hidden)

    parameters = weight(40, 64, dtype=dtype), rand(40, dtype=dtype)
    backend = check(fn, [rand(*batch, NODES, 32, dtype=dtype), *parameters, index(), index()])
    assert backend.applied["messages"]
    assert not [call for call in backend.calls("walk_segments") if '"total"' in call.args[2]]


def wide_mlp(e, w, v):
    """A trained norm of this width is no part of the row program, nor is a residual behind it."""
    return F.layer_norm(F.linear(F.silu(F.linear(e, w)), v), [168])


def wide_weights():
    return [nn.Parameter(weight(168, 168, dtype=HALF)) for _ in range(2)]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stage_of_tiles_adds_a_residuals_gradient(batch, dynamic):
    def two_blocks(e, *weights):
        e = e + wide_mlp(e, *weights[:2])
        return e + wide_mlp(e, *weights[2:])

    arguments = [rand(*batch, EDGES, 168, dtype=HALF), *wide_weights(), *wide_weights()]
    backend = check(two_blocks, arguments, dynamic=dynamic)
    assert backend.applied["dense_layers"] == 2
    assert not backend.calls("add")


def test_a_gradient_that_two_inputs_share_gets_no_addend():
    def fn(a, b, w, v):
        both = a + b
        return a + wide_mlp(both, w, v), both.detach()

    backend = check(fn, [*(rand(EDGES, 168, dtype=HALF) for _ in range(2)), *wide_weights()])
    assert backend.applied["dense_layers"]
    assert len(backend.calls("add")) == 2


def under_autocast(fn, *shapes):
    edges = [rand(EDGES, 32), index()]
    weights = [nn.Parameter(weight(*shape)) for shape in shapes]
    context = partial(torch.autocast, DEVICE, HALF)
    return check(fn, [rand(NODES, 32), *edges, *weights], context=context, eps=1e-3)


def mlp(rows, w, v):
    return F.linear(F.linear(rows, w).tanh(), v)


def dtypes_of_sums(backend):
    return [call.meta["val"].dtype for call in backend.calls("sum_segments")]


def casts_of_nodes(backend):
    casts = backend.calls("convert_element_type")
    return [cast for cast in casts if NODES in cast.meta["val"].shape]


@pytest.mark.parametrize("is_returned", [False, True])
def test_sums_that_only_a_linear_reads_stay_in_half_precision_both_ways(is_returned):
    def fn(x, e, receivers, *weights):
        incoming = total(e + mlp(e, *weights[:2]), receivers)
        x = x + mlp(torch.cat([incoming, x], 1), *weights[2:])
        return (x, incoming) if is_returned else x

    backend = under_autocast(fn, (32, 32), (32, 32), (32, 64), (32, 32))
    assert backend.applied["dense_layers"] == 2
    assert dtypes_of_sums(backend) == [torch.float32 if is_returned else HALF]
    assert not casts_of_nodes(backend)


def test_a_stage_of_tiles_writes_the_next_layers_table():
    def fn(x, e, receivers, *weights):
        x = x + mlp(x, *weights[:2])
        return x, mlp(torch.cat([e, x[receivers]], 1), *weights[2:]).tanh()

    backend = under_autocast(fn, (32, 32), (32, 32), (32, 64), (32, 32))
    assert backend.applied["split_linear"]
    assert not [cast for cast in casts_of_nodes(backend) if cast.graph is backend.graphs[0].graph]
