import pytest
import torch
from support import index

from meshfuse.kernels.graph.sort import sort

ON_A_GPU = pytest.param(3_000_001, 70_000, marks=pytest.mark.gpu)  # several steps of the scan


@pytest.mark.parametrize(
    ("rows", "limit"), [(0, 5), (1, 1), (128, 512), (300, 513), (300, 2**27 + 1), ON_A_GPU]
)
@pytest.mark.parametrize("given", ["shuffled", "sorted", "sorted but for the last"])
def test_it_is_torchs_stable_sort(rows, limit, given):
    keys = index(limit, rows, torch.int32)
    keys[::3] = limit - 1
    if given != "shuffled":
        keys = keys.sort().values
    if given == "sorted but for the last":
        keys[-1:] = 0
    expected = torch.sort(keys, stable=True)
    assert torch.equal(sort(keys, limit), expected.values.long() << 32 | expected.indices)
