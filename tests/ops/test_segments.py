import pytest
import torch
from support import DEVICE, DTYPES, assert_same, index, rand, run_python

from meshfuse.kernels.runtime.limits import CHUNK_ROWS as CHUNK
from meshfuse.ops import segment_sum
from meshfuse.ops.plan import index_plan
from meshfuse.ops.segments import planned_sum


def by_index_add(values, index, segments):
    return values.new_zeros(segments, *values.shape[1:]).index_add(0, index, values)


DEGREES = {
    "no rows": [0, 0, 0],
    "last segments empty": [3, 1, 0, 0],
    "around one chunk": [CHUNK - 1, CHUNK, CHUNK + 1, 1],
    "long ones share a chunk": [5, CHUNK + 9, 2 * CHUNK + 30, 3, CHUNK + 1],
    "long ones on chunk boundaries": [2 * CHUNK, 3 * CHUNK, 0, 2 * CHUNK],
    "thousands among thirties": [30, 30, 4500, 30],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("degrees", DEGREES)
def test_any_degrees(degrees, dtype):
    counts = torch.tensor(DEGREES[degrees])
    shuffled = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))].to(DEVICE)
    values = torch.randint(-1, 2, (len(shuffled), 12)).to(DEVICE, dtype)  # so the sums are exact
    expected = by_index_add(values.double(), shuffled, len(counts))
    assert torch.equal(segment_sum(values, shuffled, len(counts)).double(), expected)


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 3, 5), (9, 1500), (50, 0)], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_any_row_shape(shape, index_dtype):
    strided = index(6, 2 * shape[0], index_dtype)[::2]
    assert_same(by_index_add, (rand(*shape), strided, 7), lambda _: segment_sum)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_is_twice_differentiable(dtype):
    values, receivers = rand(20, 4, dtype=dtype), index(5, 20)

    def second_derivative(total):
        [slope] = torch.autograd.grad(
            total(values, receivers, 5).sin().sum(), values, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), values)

    torch.testing.assert_close(second_derivative(segment_sum), second_derivative(by_index_add))


def test_it_compiles_as_one_graph():
    compiled = torch.compile(segment_sum, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(by_index_add, (rand(20, 4), index(5, 20), 5), lambda _: compiled)


@pytest.mark.parametrize(
    ("values", "receivers", "segments", "error", "named"),
    [
        (torch.ones(3, 2), torch.zeros(4).long(), 2, ValueError, r"\(4,\) and \(3, 2\)"),
        (torch.ones(3, 2), torch.zeros(3, 1).long(), 2, ValueError, r"\(3, 1\)"),
        (torch.ones(3, 2), torch.zeros(3), 2, TypeError, "torch.float32"),
        (torch.ones(3, 2).int(), torch.zeros(3).long(), 2, TypeError, "torch.int32"),
        (torch.ones(3, 2), torch.zeros(3).long(), -2, ValueError, "-2"),
        (torch.ones(3, 2), torch.zeros(3).long(), 2.5, TypeError, "2.5"),
        (torch.ones(3, 2), torch.zeros(3, device="meta").long(), 2, ValueError, "meta"),
        (torch.ones(3, 2), torch.tensor([0, 2, 1]), 2, IndexError, "index 2 .* size 2"),
        (torch.ones(3, 2), torch.tensor([0, -1, 1]), 2, IndexError, "index -1"),
        (torch.ones(3, 2), torch.tensor([0, 2**32, 1]), 2, IndexError, "index 4294967296"),
    ],
)
def test_bad_arguments_are_named(values, receivers, segments, error, named):
    with pytest.raises(error, match=named):
        segment_sum(values, receivers, segments)


def test_too_many_segments_are_refused_before_allocating():
    with pytest.raises(ValueError, match="at most 2,000,000,000 rows, got 3,000,000,000"):
        segment_sum(rand(3, 2), index(2, 3), 3_000_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [-1, 2, 2**32])
def test_an_index_out_of_range_trips_a_device_side_assertion(bad):
    program = (
        "import torch, meshfuse; x = torch.ones(3, 8).cuda();"
        f"print(meshfuse.ops.segment_sum(x, torch.tensor([0, {bad}, 1]).cuda(), 2))"
    )
    finished = run_python("-c", program)
    assert "meshfuse: index out of range" in finished.stdout + finished.stderr
    assert "device-side assert" in finished.stderr


def test_a_batch_of_single_rows_whose_stride_says_nothing():
    values, at = rand(3, 4, 1, grad=False).mT, index(5, 1)
    sums = planned_sum(values, index_plan(at, 5, [], [], False), [3, 5, 4], 1, 2, False)
    assert torch.equal(sums, values.new_zeros(3, 5, 4).index_add(1, at, values))
