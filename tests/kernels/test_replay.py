"""The tape's bookkeeping, with a stand-in kernel that notes the pointers it is started on."""

import pytest
import torch

from meshfuse.kernels.runtime import replay
from meshfuse.kernels.runtime.call_sites import CallSite
from meshfuse.kernels.runtime.launch import describe


class Kernel:
    function = packed_metadata = None

    def __init__(self):
        self.started = []

    def run(self, *arguments):
        self.started.append(arguments[9:])


@pytest.fixture
def taped(monkeypatch):
    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    monkeypatch.setattr("meshfuse.internals.empty_on_current_gpu", allocate)
    monkeypatch.setattr("meshfuse.internals.raw_stream", lambda device: 0)
    kernel = Kernel()

    def run(inputs, bias, scale):
        out, spare = torch.empty_like(inputs[0]), replay.scratch(inputs[0], 3)
        operands = (tuple(x.contiguous() for x in reversed(inputs)), bias, out, spare)
        replay.note(replay.Launch(kernel, 1, operands, (scale,)))
        return None, out

    return replay.Replayed(run), kernel.started


@pytest.fixture
def operator(taped):
    replayed, started = taped
    return (lambda *arguments: replayed(-1, arguments)), started


@pytest.fixture
def site(taped, operator, monkeypatch):
    """For a call on two buffers, as generated code makes it."""
    monkeypatch.setattr("meshfuse.internals.current_gpu", lambda: -1)
    return CallSite(operator[0], taped[0], ["first", "second"])


def pair(rows=4, dtype=torch.float32):
    return [torch.empty(rows, 4, dtype=dtype) for _ in range(2)]


def test_a_second_call_starts_the_kernel_on_its_own_tensors(operator):
    call, started = operator
    first, second = pair(), pair()
    _, kept = call(first, None, 2)
    nothing, out = call(second, None, 2)
    [(inputs, bias, result, spare, scale)] = started
    assert inputs == (second[1].data_ptr(), second[0].data_ptr())
    assert (nothing, bias, result, scale) == (None, None, out.data_ptr(), 2)
    assert len({kept.data_ptr(), result, spare}) == 3


@pytest.mark.parametrize(
    "other",
    [
        lambda: (pair(5), None, 2),
        lambda: (pair(dtype=torch.int32), None, 2),
        lambda: ([x.T for x in pair()], None, 2),
        lambda: ([torch.empty(17)[1:].view(4, 4) for _ in range(2)], None, 2),
        lambda: (pair()[:1], None, 2),
        lambda: (pair(), torch.empty(4), 2),
        lambda: (pair(), None, 3),
    ],
    ids=["shape", "dtype", "strides", "alignment", "count", "presence", "scalar"],
)
def test_another_signature_is_not_replayed(operator, other):
    call, started = operator
    call(pair(), None, 2)
    call(*other())
    assert not started


@pytest.mark.parametrize(
    ("first", "second"),
    [(pair()[:1] * 2, pair()), ([x.T for x in pair()], [x.T for x in pair()])],
    ids=["one tensor twice", "copied by PyTorch"],
)
def test_a_call_whose_pointers_mislead_is_not_taped(operator, first, second):
    call, started = operator
    call(first, None, 2)
    call(second, None, 2)
    assert not started


def test_an_untested_triton_launches_in_its_public_way(operator, monkeypatch):
    call, started = operator
    monkeypatch.setattr("triton.__version__", "3.99.0")
    call(pair(), None, 2)
    call(pair(), None, 2)
    assert not started


def test_old_tapes_are_dropped(operator):
    call, started = operator
    for rows in (*range(1, replay.MAX_TAPES + 2), 1):
        call(pair(rows), None, 2)
    assert not started


def test_a_descriptor_is_made_anew_for_its_tensor(monkeypatch):
    monkeypatch.setattr("meshfuse.internals.raw_stream", lambda device: 0)
    kernel = Kernel()

    def run(x):
        replay.note(replay.Launch(kernel, 1, (describe(x, 2, 4),), ()))
        return ()

    replayed, (first, second) = replay.Replayed(run), pair()
    replayed(0, (first,))
    replayed(0, (second,))
    [[described]] = kernel.started
    assert described.base.data_ptr() == second.data_ptr()
    assert (described.shape, described.strides) == ([4, 4], [4, 1])


def test_a_call_site_finds_its_views_in_other_buffers(site, taped):
    first, second = pair(), pair()
    assert site.play(*first) is None
    site.run(first, [first[0][1:], first[1][:3]], None, 2)
    _, out = site.play(*second)
    [(inputs, _, result, *_)] = taped[1]
    assert inputs == (second[1].data_ptr(), second[0][1:].data_ptr())
    assert (result, out.shape) == (out.data_ptr(), (3, 4))


def misaligned():
    return [torch.empty(17)[1:].view(4, 4) for _ in range(2)]


@pytest.mark.parametrize(
    ("first", "second"),
    [(pair()[:1] * 2, pair()), (misaligned(), pair()), (pair(), misaligned())],
    ids=["one tensor twice", "misaligned at first", "misaligned later"],
)
def test_a_call_site_does_not_play_a_tape_that_was_made_for_other_pointers(site, first, second):
    site.run(first, first, None, 2)
    assert site.play(*second) is None


def test_a_call_site_does_not_play_on_another_gpu(site, monkeypatch):
    site.run(buffers := pair(), buffers, None, 2)
    monkeypatch.setattr("meshfuse.internals.current_gpu", lambda: 1)
    assert site.play(*buffers) is None
