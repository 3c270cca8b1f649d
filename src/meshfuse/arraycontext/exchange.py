"""A stand-in for an mpi4py communicator that puts a compiled function's messages in its graph.

grudge copies each boundary to the host, posts `Isend` and `Irecv` for every neighbour, waits, and
copies back. While tracing, the copies are only names, and all that was posted before the first copy
back becomes one `all_to_all`. Otherwise every call goes to MPI.
"""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.fx import Node

from meshfuse import torch_internals
from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.elementwise import filled, torch_dtype
from meshfuse.arraycontext.group import group_of
from meshfuse.arraycontext.schedule import Collective, Messages, idle_rounds
from meshfuse.arraycontext.tracing import Trace, TracingError, Value, call, example

_REDUCTIONS = {"SUM": "sum", "MIN": "min", "MAX": "max", "PROD": "product"}


def _mpi() -> Any:
    return importlib.import_module("mpi4py.MPI")


class HostArray:
    """What `to_numpy` gives for a traced array: it can be sent, and copied back."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], value: Value | None) -> None:
        self.shape, self.dtype, self.value = shape, dtype, value

    def on_device(self) -> TorchArray:
        if self.value is None:
            raise TracingError("this buffer came from empty_like, and nothing was received into it")
        return TorchArray(self.value)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> "HostArray":
        if function is not np.empty_like or len(args) > 1 or kwargs:
            self._refuse()
        return HostArray(self.shape, self.dtype, None)

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise TracingError(
            "inside a compiled function, the result of to_numpy can only go to Isend, allreduce or "
            "from_numpy; use actx.np, or move this out of the function"
        )

    __array__ = __bool__ = __float__ = __int__ = __getitem__ = __reduce__ = item = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __neg__ = __abs__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = any = all = _refuse


class _Message(NamedTuple):
    peer: int
    tag: int
    buffer: Any

    @property
    def length(self) -> int:
        return math.prod(self.buffer.shape)


def _by_peer(messages: list[_Message]) -> Messages:
    found: Messages = {}
    for message in messages:
        found.setdefault(message.peer, []).append((message.tag, message.length))
    return found


@dataclass
class _Recording:
    trace: Trace
    sends: list[_Message] = field(default_factory=list)  # since the last exchange
    receives: list[_Message] = field(default_factory=list)
    delivered: dict[int, tuple[Any, Value]] = field(default_factory=dict)  # by the buffer's id
    started: list[tuple[Node, Collective]] = field(default_factory=list)


class Communicator:
    def __init__(self, comm: Any, device: torch.device) -> None:
        self._comm, self._device = comm, device
        self._group: str | None = None
        self._recording: _Recording | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._comm, name)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Any:
        if not (self._recording and isinstance(buf, HostArray)):
            return self._comm.Isend(buf, dest, tag=tag)
        self._recording.sends.append(_Message(dest, tag, buf.on_device()))
        return _mpi().Request()  # a null request, which is complete

    def Irecv(self, buf: Any, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        if not (recording and (isinstance(buf, HostArray) or recording.sends)):
            return self._comm.Irecv(buf, *args, **kwargs)
        named = dict(zip(("source", "tag"), args, strict=False)) | kwargs
        if min(named.get("source", -1), named.get("tag", -1)) < 0:
            raise TracingError("inside a compiled function, Irecv needs a source and a tag")
        recording.receives.append(_Message(named["source"], named["tag"], buf))
        return _mpi().Request()

    def allreduce(self, sendobj: Any, op: Any = None) -> Any:
        op = _mpi().SUM if op is None else op
        if not (self._recording and isinstance(sendobj, HostArray)):
            return self._comm.allreduce(sendobj, op=op)
        name = next((ours for key, ours in _REDUCTIONS.items() if getattr(_mpi(), key) == op), None)
        if name is None:
            raise TracingError(f"inside a compiled function, op must be in {list(_REDUCTIONS)}")
        value = sendobj.on_device().value
        if self._group is not None:
            plan = Collective(example(value).dtype, reduction=(name, sendobj.shape))
            arguments = call("contiguous", value), name
            value = self._start(self._recording, "all_reduce", arguments, sendobj.shape, plan)
        return HostArray(sendobj.shape, sendobj.dtype, value)

    def received(self, buffer: Any) -> Value | None:
        """What a traced `Irecv` has put into `buffer`, if it was given to one."""
        if (recording := self._recording) is None:
            return None
        if any(message.buffer is buffer for message in recording.receives):
            self._exchange(recording)
        return recording.delivered.get(id(buffer), (None, None))[1]

    @contextmanager
    def recording(self, trace: Trace) -> Iterator[None]:
        """All ranks must do this together."""
        if self._group is None and self._comm.Get_size() > 1:
            self._group = group_of(self._comm, self._device)
        self._recording = recording = _Recording(trace)
        try:
            yield
            self._exchange(recording)
        finally:
            self._recording = None
        plans = self._comm.allgather([plan for _, plan in recording.started])
        for position, dtype in idle_rounds(plans, self._comm.Get_rank()):
            self._attend(recording, position, dtype)

    def _collective(
        self, trace: Trace, name: str, arguments: tuple[Any, ...], shape: tuple[int, ...]
    ) -> tuple[Node, Node]:
        """The node that starts it, and the one that waits for it."""
        like, operator = example(arguments[0]), torch_internals.collective_operator
        start = trace.add_call(operator(name), (*arguments, self._group), trace.blank(shape, like))
        return start, trace.add_call(operator("wait_tensor"), (start,), trace.blank(shape, like))

    def _start(
        self, recording: _Recording, name: str, arguments: Any, shape: Any, plan: Collective
    ) -> Node:
        start, result = self._collective(recording.trace, name, arguments, shape)
        recording.started.append((start, plan))
        return result

    def _counts(self, messages: list[_Message]) -> list[int]:
        counts = [0] * self._comm.Get_size()
        for message in messages:
            if not 0 <= message.peer < len(counts):
                raise ValueError(f"there is no rank {message.peer} among {len(counts)}")
            counts[message.peer] += message.length
        return counts

    def _exchange(self, recording: _Recording) -> None:
        # As in MPI, the messages of one peer and tag match in the order in which they were posted.
        sends = sorted(recording.sends, key=lambda message: message[:2])
        receives = sorted(recording.receives, key=lambda message: message[:2])
        recording.sends, recording.receives = [], []
        if not (dtypes := {message.buffer.dtype for message in sends + receives}):
            return
        if len(dtypes) > 1:
            raise TracingError(f"the messages of one exchange must have one dtype, got {dtypes}")
        [dtype] = dtypes
        pieces = [message.buffer.ravel().value for message in sends]
        rows = call(torch.cat, pieces, 0) if pieces else filled((0,), 0, dtype, self._device)
        incoming, outgoing = self._counts(receives), self._counts(sends)
        plan = Collective(torch_dtype(dtype), _by_peer(sends), _by_peer(receives))
        if self._group is None:  # a lone rank receives what it sends
            idle_rounds([[plan]], 0)
        else:
            arguments = rows, incoming, outgoing
            rows = self._start(recording, "all_to_all_single", arguments, (sum(incoming),), plan)
        offset = 0
        for message in receives:
            piece = TorchArray(rows)[offset : offset + message.length].reshape(message.buffer.shape)
            recording.delivered[id(message.buffer)] = message.buffer, piece.value
            offset += message.length

    def _attend(self, recording: _Recording, position: int, dtype: torch.dtype) -> None:
        """Join an exchange of other ranks, with one number from this rank to itself."""
        started = recording.started
        counts = [int(rank == self._comm.Get_rank()) for rank in range(self._comm.Get_size())]
        arguments = torch.zeros(1, dtype=dtype, device=self._device), counts, counts
        nodes = self._collective(recording.trace, "all_to_all_single", arguments, (1,))
        if position < len(started):
            for node in nodes:
                started[position][0].prepend(node)
