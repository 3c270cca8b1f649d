"""Replaying an operator's launches, so that the host keeps ahead of the GPU.

Choosing tiles, building arguments and Triton's own look-up take longer than a narrow network's
kernels run. But all of it follows from the *signature* of a call: each tensor's shape, strides,
dtype and alignment, and the other arguments. The first call with a signature runs as written and is
taped. Later ones allocate the same buffers and start the same kernels on new pointers. A tape holds
no tensor and no data, so it cannot go stale.

On an H100's host, a launch with six tensors takes 33 µs as written and 19 µs replayed, and a
host-bound step of MeshGraphNet 16.4 and 10.8 ms. The same launch takes 13 µs through `triton_op`
and Inductor's static launcher. But that cannot trace a tuple of tensors, which the matmuls and the
row programs take, and it would fix each tile when the graph is compiled.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse import internals, versions

MAX_TAPES = 256  # for each operator; a new mesh size each step must not grow without end
MAX_DESCRIPTORS = 64  # for each operand on a tape; the allocator hands out the same addresses again
_PLAIN = frozenset([type(None), bool, int, float, str, torch.dtype])  # faster told than a tensor


class Launch(NamedTuple):
    kernel: Any  # compiled
    programs: int
    operands: tuple[Any, ...]  # tensors, None, tuples and descriptors
    scalars: tuple[Any, ...]


@dataclass
class _Recording:
    buffers: list[Tensor] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def scratch(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A buffer that only kernels touch."""
    buffer = like.new_empty(shape, dtype=dtype)
    if recording := _recording.get():
        recording.buffers.append(buffer)
    return buffer


def note(launch: Launch) -> None:
    if recording := _recording.get():
        recording.launches.append(launch)


_thread = threading.local()


def bind_context() -> None:
    """The driver fills a descriptor only in a thread with a context; autograd's start without."""
    if not hasattr(_thread, "is_bound") and torch.cuda.is_initialized():
        torch.zeros((), device="cuda")
        _thread.is_bound = True


# Slots number a call's pointers: None, then the arguments', then the new buffers'. A finder takes
# those pointers, and gives an operand or a tuple of operands.
_Finder = Callable[[list[Any]], Any]


def _descriptor_finder(slot: int, fields: dict[str, Any]) -> _Finder:
    @functools.lru_cache(MAX_DESCRIPTORS)
    def at(pointer: int) -> Any:
        return SimpleNamespace(base=SimpleNamespace(data_ptr=pointer.__int__), **fields)

    def find(pointers: list[Any]) -> Any:
        bind_context()
        return at(pointers[slot])

    return find


def _finder(operand: Any, slots: dict[Any, int]) -> _Finder:
    def slot_of(tensor: Tensor | None) -> int:
        return slots[None if tensor is None else tensor.data_ptr()]

    if is_dataclass(operand):
        fields = dict(vars(operand))
        return _descriptor_finder(slot_of(fields.pop("base")), fields)
    if not isinstance(operand, tuple):
        return itemgetter(slot_of(operand))
    if len(operand) > 1 and all(part is None or isinstance(part, Tensor) for part in operand):
        return itemgetter(*map(slot_of, operand))
    parts = [_finder(part, slots) for part in operand]
    return lambda pointers: tuple([find(pointers) for find in parts])


class Tape(NamedTuple):
    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: list[tuple[Callable[..., None], int, tuple[Any, ...], _Finder, tuple[Any, ...]]]
    outputs: Callable[[list[Any]], Any]  # picks them from None and the buffers

    def play(self, pointers: list[Any], device: int) -> Any:
        made: list[Any] = [None]
        for shape, strides, dtype in self.buffers:
            made.append(buffer := internals.empty_on_current_gpu(shape, strides, dtype))
            pointers.append(buffer.data_ptr())
        stream = internals.raw_stream(device)
        for start, programs, kernel, find, scalars in self.launches:
            start(programs, 1, 1, stream, *kernel, *find(pointers), *scalars)
        return self.outputs(made)


def _handles(kernel: Any) -> tuple[Any, ...]:
    """What Triton's launcher takes between the stream and the arguments. No hook is called."""
    return kernel.function, kernel.packed_metadata, None, None, None


def _make_tape(recording: _Recording, pointers: list[Any], result: Any) -> Tape | None:
    """None if a pointer does not tell which tensor was meant, or belongs to none that is known."""
    import triton  # this module is also imported where there is none

    # A tape calls Triton's private launcher, which an untested release may have changed.
    if not versions.is_tested("triton", triton.__version__):
        return None
    outputs = [result] if isinstance(result, Tensor) else result
    buffers = [output for output in outputs if output is not None] + recording.buffers
    own = [None, *(buffer.data_ptr() for buffer in buffers)]
    slots = {pointer: slot for slot, pointer in enumerate(pointers + own[1:])}
    if len(slots) < len(set(pointers)) + len(buffers):
        return None
    try:
        launches = [
            (kernel.run, programs, _handles(kernel), _finder(operands, slots), scalars)
            for kernel, programs, operands, scalars in recording.launches
        ]
    except KeyError:  # such as the dense copy of a strided argument, which PyTorch made
        return None
    return Tape(
        [(tuple(buffer.shape), buffer.stride(), buffer.dtype) for buffer in buffers],
        launches,
        _finder(result, {pointer: position for position, pointer in enumerate(own)}),
    )


def _read(arguments: Sequence[Any], signature: list[Hashable], pointers: list[Any]) -> None:
    for argument in arguments:
        if (kind := type(argument)) in _PLAIN:
            signature.append(argument)
        elif kind is list:
            signature.append(len(argument))
            _read(argument, signature, pointers)
        elif kind is Tensor or isinstance(argument, Tensor):
            pointers.append(pointer := argument.data_ptr())
            signature += (argument.shape, argument.stride(), argument.dtype, pointer & 15)
        else:
            signature.append(argument)


def _signature(device: int, arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """With the pointers of the call's first slots."""
    signature: list[Hashable] = [device]
    pointers: list[Any] = [None]
    _read(arguments, signature, pointers)
    if len(set(pointers)) < len(pointers):  # such a tape holds only for the same repeats
        signature += map(pointers.index, pointers)
    return tuple(signature), pointers


class Replayed:
    """`run`, for tensors on the current GPU. It may only allocate and launch kernels."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run
        self._tapes: dict[Hashable, Tape] = {}

    def tape_for(self, device: int, arguments: Sequence[Any]) -> tuple[Tape | None, list[Any]]:
        """With the pointers that it would be played on."""
        key, pointers = _signature(device, arguments)
        return self._tapes.get(key), pointers

    def __call__(self, device: int, arguments: Sequence[Any]) -> Any:
        key, pointers = _signature(device, arguments)
        if tape := self._tapes.get(key):
            return tape.play(pointers, device)
        token = _recording.set(recording := _Recording())
        try:
            result = self._run(*arguments)
        finally:
            _recording.reset(token)
        if tape := _make_tape(recording, pointers, result):
            if len(self._tapes) >= MAX_TAPES:
                self._tapes.clear()
            self._tapes[key] = tape
        return result
