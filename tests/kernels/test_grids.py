"""The grids of the largest tensors, against CUDA's limits. The tensors have no memory."""

import pytest
import torch
from support import DEVICE

from meshfuse.kernels import sum_partials
from meshfuse.kernels.graph import last_writer, plan, segments, sort
from meshfuse.kernels.matmul import activation_backward, epilogue, strided
from meshfuse.kernels.norm import backward, forward
from meshfuse.kernels.runtime.limits import MAX_NORM_WIDTH, MAX_ROWS, partial_count
from meshfuse.ops import segment_sum
from meshfuse.ops.axes import Arrangement, Axis
from meshfuse.ops.contraction import way_costs

CUDA_LIMITS = (2**31 - 1, 65_535, 65_535)


@pytest.fixture
def grids(monkeypatch):
    """The grid of each launch, by the kernel's name. Nothing runs."""
    found = {}

    def note(kernel, grid):
        found[kernel.__name__] = grid
        return lambda *arguments, **options: None

    monkeypatch.setattr(type(segments.segment_sum_kernel), "__getitem__", note)
    return found


def empty(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("rows", "width"),
    [(MAX_ROWS, 1), (MAX_ROWS, 64), (1 << 17, 1 << 19), (100, 1 << 27), (2, MAX_NORM_WIDTH)],
)
def test_every_grid_fits(grids, rows, width):
    x, row, statistics = empty(rows, width), empty(width), empty(rows, 2)
    index = empty(rows, dtype=torch.int32)
    items = empty(partial_count(rows) + rows, 4, dtype=torch.int32)
    plan.flat_index(index, index, rows, 1, True)
    plan.work_items(sort.sort(index, rows), index, items)
    last_writer.last_writer([index], index)
    segments.segment_sum(x, [segments.Sum(index, items, x)] * 2, False)
    forward.norm(forward.Outputs(x, None, None, statistics, None), x, 1e-5, True)
    wanted = backward.Gradients(x, None, None, row, row, row)
    backward.norm_backward(wanted, x, statistics, True, weight=row, grad_out=x)
    activation_backward.activation_backward(x, x, "gelu", x, row)
    epilogue.epilogue_matmul([empty(rows, 16)], [empty(width, 16)], x)
    assert {"segment_sum_kernel", "join_partials_kernel", "sum_partials_kernel"} < set(grids)
    for name, grid in grids.items():
        assert all(map(int.__le__, grid, CUDA_LIMITS)), (name, grid)


def test_a_batch_of_too_many_matrices_does_not_reach_the_kernel(grids):
    one, batch = Axis(1, 1, 1, 1), (Axis(1 << 16, 0, 1, 1), Axis(1 << 15, 1, 0, 1 << 16))
    costs = way_costs(Arrangement(one, one, one, (), batch), 2, False, False, True)
    assert min(costs, key=costs.get) == "copies"
    with pytest.raises(ValueError, match="2,147,483,648 blocks of strided_matmul_kernel"):
        strided.strided_matmul(empty(1), empty(1), empty(1), [one] * 3, (), batch, 1.0, None)
    assert not grids


def test_programs_find_their_rows_and_columns():
    """Several bands of long and short segments, each cut into several parts."""
    values = torch.randint(8, (1100, segments.MAX_COLUMNS + 3), device=DEVICE).float()
    index = torch.arange(1100, device=DEVICE) // 1030 + torch.arange(1100, device=DEVICE) // 1098
    expected = values.new_zeros(3, values.shape[1]).index_add(0, index, values)
    assert torch.equal(segment_sum(values, index, 3), expected)
    partials = values[:9].view(3, 3, -1)
    totals = torch.empty_like(expected)
    sum_partials.sum_partials(partials, list(totals))
    assert torch.equal(totals, partials.sum(0))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(70, 8_400_000), (3, 70_000_000), (2, 2**31 + 24)])
def test_segment_sum_of_very_wide_rows(rows, width):
    if torch.cuda.mem_get_info()[0] < 8 * width * (partial_count(rows) + 1) + 2 * rows * width:
        pytest.skip("needs more free GPU memory")
    values = torch.ones(rows, width, device="cuda", dtype=torch.half)
    values[:, -1] = 2
    [sums] = segment_sum(values, torch.zeros(rows, dtype=torch.int64, device="cuda"), 1)
    assert [extreme.item() for extreme in sums[:-1].aminmax()] == [rows, rows]
    assert sums[-1].item() == 2 * rows
