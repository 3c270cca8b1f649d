import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, check, rand, weight

EDGES = 700


def layer(sources, targets, e, w, senders, receivers):
    ends = sources[..., senders, :], targets[..., receivers, :]
    return F.silu(F.linear(torch.cat([e, *ends], -1), w))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(("sources", "targets"), [(40, 40), (131, 7), (1, 90)])
def test_both_tables_get_their_gradients_from_one_launch(batch, sources, targets):
    """A few nodes have segments so long that they are summed in parts."""
    rows = [rand(*batch, count, 32) for count in (sources, targets, EDGES)]
    ends = [torch.randint(count, (EDGES,), device=DEVICE) for count in (sources, targets)]
    backend = check(layer, [*rows, weight(32, 96), *ends])
    assert len(backend.calls("sum_by_both")) == 1
    assert not backend.calls("sum_segments")
