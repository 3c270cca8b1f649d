"""Replaying an operator's launches, so that the host keeps ahead of the GPU.

Choosing tiles, building arguments and Triton's own look-up take longer than a narrow network's
kernels run. But all of it follows from the *signature* of a call: each tensor's shape, strides,
dtype and alignment, and the other arguments. The first call with a signature runs as written and is
taped. Later ones allocate the same buffers and start the same kernels on new pointers. A tape holds
no tensor and no data, so it cannot go stale.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuse import torch_internals

MAX_TAPES = 256  # for each operator; a new mesh size each step must not grow without end


class Launch(NamedTuple):
    kernel: Any  # compiled
    grid: tuple[int, int]
    operands: Sequence[Any]  # tensors, None, tuples and descriptors; on a tape, their slots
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


class _Described(NamedTuple):
    """A descriptor on a tape: its tensor's slot, and its other fields."""

    slot: int
    fields: dict[str, Any]

    def at(self, pointers: list[Any]) -> Any:
        bind_context()
        base = SimpleNamespace(data_ptr=pointers[self.slot].__int__)
        return SimpleNamespace(base=base, **self.fields)


def _resolve(slots: Any, pointers: list[Any]) -> Any:
    return slots.at(pointers) if type(slots) is _Described else tuple([pointers[s] for s in slots])


class _Tape(NamedTuple):
    """Slots number a call's pointers: None, then the arguments', then the new buffers'."""

    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: list[Launch]
    outputs: list[int | None]  # positions among the buffers

    def play(self, pointers: list[Any], device: int) -> list[Tensor | None]:
        allocate = torch_internals.empty_on_current_gpu
        buffers = [allocate(*buffer) for buffer in self.buffers]
        pointers += [buffer.data_ptr() for buffer in buffers]
        stream = torch_internals.raw_stream(device)
        for kernel, grid, slots, scalars in self.launches:
            operands = [
                pointers[slot] if type(slot) is int else _resolve(slot, pointers) for slot in slots
            ]
            handles = (stream, kernel.function, kernel.packed_metadata, None, None, None)
            kernel.run(*grid, 1, *handles, *operands, *scalars)
        return [None if position is None else buffers[position] for position in self.outputs]


def _make_tape(recording: _Recording, pointers: list[Any], outputs: Sequence[Any]) -> _Tape | None:
    """None if a pointer does not tell which tensor was meant, or belongs to none that is known."""
    results = [output for output in outputs if output is not None]
    buffers = results + recording.buffers
    pointers = pointers + [buffer.data_ptr() for buffer in buffers]
    slots = {pointer: slot for slot, pointer in enumerate(pointers)}
    if len(slots) < len(pointers):
        return None

    def slot_of(operand: Any) -> Any:
        if isinstance(operand, tuple):
            return tuple(map(slot_of, operand))
        if is_dataclass(operand):
            fields = dict(vars(operand))
            return _Described(slot_of(fields.pop("base")), fields)
        return slots[None if operand is None else operand.data_ptr()]

    try:
        launches = [
            launch._replace(operands=slot_of(launch.operands)) for launch in recording.launches
        ]
    except KeyError:  # such as the dense copy of a strided argument, which PyTorch made
        return None
    positions = iter(range(len(results)))
    return _Tape(
        [(tuple(buffer.shape), buffer.stride(), buffer.dtype) for buffer in buffers],
        launches,
        [None if output is None else next(positions) for output in outputs],
    )


def _read(arguments: Sequence[Any], signature: list[Hashable], pointers: list[Any]) -> None:
    for argument in arguments:
        if isinstance(argument, Tensor):
            pointers.append(pointer := argument.data_ptr())
            signature += (argument.shape, argument.stride(), argument.dtype, pointer & 15)
        elif type(argument) is list:
            signature.append(len(argument))
            _read(argument, signature, pointers)
        else:
            signature.append(argument)


class Replayed:
    """`run`, for tensors on the current GPU. It may only allocate and launch kernels."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run
        self._tapes: dict[Hashable, tuple[_Tape, bool]] = {}

    def __call__(self, device: int, arguments: Sequence[Any]) -> Any:
        signature: list[Hashable] = [device]
        pointers: list[Any] = [None]
        _read(arguments, signature, pointers)
        if known := self._tapes.get(key := tuple(signature)):
            outputs = known[0].play(pointers, device)
            return outputs[0] if known[1] else tuple(outputs)
        token = _recording.set(recording := _Recording())
        try:
            result = self._run(*arguments)
        finally:
            _recording.reset(token)
        is_single = isinstance(result, Tensor)
        if tape := _make_tape(recording, pointers, [result] if is_single else result):
            if len(self._tapes) >= MAX_TAPES:
                self._tapes.clear()
            self._tapes[key] = (tape, is_single)
        return result
