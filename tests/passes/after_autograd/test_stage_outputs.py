import pytest
import torch
import torch.nn.functional as F
from support import EDGES, NODES, check, index, rand, weight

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
