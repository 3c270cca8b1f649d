"""A stand-in for an mpi4py communicator that puts a compiled function's messages in its graph.

grudge copies each boundary to the host, posts `Isend` and `Irecv` for every neighbour, waits, and
copies back. While tracing, the copies are only names, and all that was posted before the first copy
back becomes one `all_to_all`. Otherwise every call goes to MPI.

Constants go through MPI at once, so that what is computed from them is constant too. But an array
may be constant on one rank and traced on its neighbour. A traced message therefore sends a *notice*
through MPI, an empty message, on which the neighbour puts its own message in the graph as well.
"""

import importlib
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.buffers import HostArray, pack, unpack
from meshfuse.arraycontext.elementwise import filled, torch_dtype
from meshfuse.arraycontext.group import group_of
from meshfuse.arraycontext.schedule import Collective, Messages, idle_rounds
from meshfuse.arraycontext.tracing import Trace, TracingError, Value, call, example

_REDUCTIONS = {"SUM": "sum", "MIN": "min", "MAX": "max", "PROD": "product"}
# A buffer that still starts with this has received a notice. The status goes to whoever waits.
_UNWRITTEN = np.frombuffer(b"nothing arrived.", np.uint8)


def _mpi() -> Any:
    return importlib.import_module("mpi4py.MPI")


class _Message(NamedTuple):
    peer: int
    tag: int
    serial: int  # as in MPI, those of one peer and tag match in the order in which they were posted
    buffer: Any

    @property
    def length(self) -> int:
        return math.prod(self.buffer.shape)


def _head(buffer: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return buffer.reshape(-1, order="A").view(np.uint8)[: len(_UNWRITTEN)]


def _by_peer(messages: list[_Message]) -> Messages:
    found: Messages = {}
    for message in messages:
        size = message.length * message.buffer.dtype.itemsize
        found.setdefault(message.peer, []).append((message.tag, message.serial, size))
    return found


@dataclass
class _Recording:
    trace: Trace
    sends: list[_Message] = field(default_factory=list)  # since the last exchange
    receives: list[_Message] = field(default_factory=list)
    delivered: dict[int, tuple[Any, Value]] = field(default_factory=dict)  # by the buffer's id
    started: list[tuple[Node, Collective]] = field(default_factory=list)
    real_sends: dict[tuple[int, ...], Any] = field(default_factory=dict)  # by their address
    real_receives: dict[int, tuple[_Message, Any]] = field(default_factory=dict)  # with the request
    unread: set[int] = field(default_factory=set)  # real buffers whose message is traced
    requests: list[Any] = field(default_factory=list)  # that no caller waits for
    posted: Counter[tuple[str, int, int]] = field(default_factory=Counter)

    def address(self, direction: str, peer: int, tag: int) -> tuple[int, int, int]:
        self.posted[direction, peer, tag] += 1
        return peer, tag, self.posted[direction, peer, tag]


class Communicator:
    def __init__(self, comm: Any, device: torch.device) -> None:
        self._comm, self._device = comm, device
        self._group: str | None = None
        self._recording: _Recording | None = None
        self._unfinished: list[list[Any]] = []  # after an error, MPI may still use their buffers

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._comm, name)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Any:
        if not (recording := self._recording):
            return self._comm.Isend(buf, dest, tag=tag)
        address = recording.address("to", dest, tag)
        if not isinstance(buf, HostArray):
            if isinstance(buf, np.ndarray):
                recording.real_sends[address] = buf.copy()
            return self._comm.Isend(buf, dest, tag=tag)
        self._check_peer(dest)
        recording.sends.append(_Message(*address, buf.on_device()))
        recording.requests.append(self._comm.Isend(np.empty(0, buf.dtype), dest, tag=tag))
        return _mpi().Request()  # a null request, which is complete

    def Irecv(self, buf: Any, *args: Any, **kwargs: Any) -> Any:
        if not (recording := self._recording):
            return self._comm.Irecv(buf, *args, **kwargs)
        named = dict(zip(("source", "tag"), args, strict=False)) | kwargs
        source, tag = named.get("source", -1), named.get("tag", -1)
        if min(source, tag) < 0:
            raise TracingError("inside a compiled function, Irecv needs a source and a tag")
        self._check_peer(source)
        recording.delivered.pop(id(buf), None)
        message = _Message(*recording.address("from", source, tag), buf)
        if isinstance(buf, HostArray):
            recording.receives.append(message)
            scratch = np.empty(buf.shape, buf.dtype)
            recording.requests.append(self._comm.Irecv(scratch, source, tag=tag))
            return _mpi().Request()
        if not isinstance(buf, np.ndarray):
            raise TracingError("inside a compiled function, Irecv takes a NumPy array")
        _head(buf)[:] = _UNWRITTEN[: buf.nbytes]
        request = self._comm.Irecv(buf, source, tag=tag)
        recording.real_receives[id(buf)] = message, request
        return request

    def allreduce(self, sendobj: Any, op: Any = None) -> Any:
        op = _mpi().SUM if op is None else op
        if not (recording := self._recording):
            return self._comm.allreduce(sendobj, op=op)
        # A rank without faces of a boundary gives a constant, and its sum is an integer.
        is_traced = isinstance(sendobj, HostArray)
        own: Any = np.asarray(sendobj) if isinstance(sendobj, int | float | complex) else sendobj
        parts = self._agree("a reduction", (is_traced, getattr(own, "dtype", None)))
        are_traced, dtypes = zip(*parts, strict=True)
        if not any(are_traced):
            return self._comm.allreduce(sendobj, op=op)
        name = next((ours for key, ours in _REDUCTIONS.items() if getattr(_mpi(), key) == op), None)
        if name is None:
            raise TracingError(f"inside a compiled function, op must be in {list(_REDUCTIONS)}")
        array = own.on_device() if is_traced else TorchArray.from_numpy(own, self._device)
        array = array.astype(np.result_type(*dtypes))
        if array.dtype.kind == "c" and name != "sum":
            raise TracingError("inside a compiled function, op must be SUM for complex numbers")
        if self._group is not None:
            packed = pack(array)
            plan = Collective(torch_dtype(packed.dtype), reduction=(name, packed.shape))
            arguments = call("contiguous", packed.value), name
            value = self._start(recording, "all_reduce", arguments, packed.shape, plan)
            array = unpack(value, array.dtype)
        return HostArray(array.shape, array.dtype, array.value)

    def received(self, buffer: Any) -> Value | None:
        """What a traced `Irecv` has put into `buffer`, if it was given to one."""
        if (recording := self._recording) is None:
            return None
        if id(buffer) in recording.real_receives:
            self._await(recording, id(buffer))
        if any(message.buffer is buffer for message in recording.receives):
            self._exchange(recording)
        recording.unread.discard(id(buffer))
        return recording.delivered.get(id(buffer), (None, None))[1]

    @contextmanager
    def recording(self, trace: Trace, is_local: bool = False) -> Iterator[None]:
        """All ranks must do this together, unless it is known that none will communicate."""
        if self._group is None and self._comm.Get_size() > 1:
            self._group = group_of(self._comm, self._device)
        self._recording = recording = _Recording(trace)
        self._unfinished.append(recording.requests)
        try:
            yield
            self._exchange(recording)
        finally:
            self._recording = None
        if recording.started or not is_local:
            plans = self._agree("its end", [plan for _, plan in recording.started])
            for position, dtype in idle_rounds(plans, self._comm.Get_rank()):
                self._attend(recording, position, dtype)
        for request in self._unfinished.pop():
            request.Wait()
        if recording.unread:
            raise TracingError(
                "inside a compiled function, a buffer that receives a traced array must go to "
                "from_numpy as it is"
            )

    def _agree(self, place: str, value: Any) -> list[Any]:
        """Each rank's `value`."""
        places, values = zip(*self._comm.allgather((place, value)), strict=True)
        if others := [rank for rank, each in enumerate(places) if each != places[0]]:
            raise TracingError(
                f"the ranks' messages do not match in a compiled function: rank 0 is at "
                f"{places[0]}; rank {others[0]} is at {places[others[0]]}"
            )
        return list(values)

    def _await(self, recording: _Recording, key: int) -> None:
        """Finish a receive into a real buffer. If either side sent a traced array, both do."""
        message, request = recording.real_receives.pop(key)
        request.Wait()
        address, buffer = message[:3], message.buffer
        constant = recording.real_sends.pop(address, None)
        is_notice = buffer.size and np.array_equal(_head(buffer), _UNWRITTEN[: buffer.nbytes])
        if is_notice or any(sent[:3] == address for sent in recording.sends):
            recording.receives.append(message)
            recording.unread.add(key)
            if constant is not None:
                array = TorchArray.from_numpy(constant, self._device)
                recording.sends.append(_Message(*address, array))

    def _collective(
        self, trace: Trace, name: str, arguments: tuple[Any, ...], shape: tuple[int, ...]
    ) -> tuple[Node, Node]:
        """The node that starts it, and the one that waits for it."""
        like, operator = example(arguments[0]), internals.collective_operator
        start = trace.add_call(operator(name), (*arguments, self._group), trace.blank(shape, like))
        return start, trace.add_call(operator("wait_tensor"), (start,), trace.blank(shape, like))

    def _start(
        self, recording: _Recording, name: str, arguments: Any, shape: Any, plan: Collective
    ) -> Node:
        start, result = self._collective(recording.trace, name, arguments, shape)
        recording.started.append((start, plan))
        return result

    def _check_peer(self, peer: int) -> None:
        if not 0 <= peer < self._comm.Get_size():
            raise ValueError(f"there is no rank {peer} among {self._comm.Get_size()}")

    def _counts(self, messages: list[_Message]) -> list[int]:
        counts = [0] * self._comm.Get_size()
        for message in messages:
            counts[message.peer] += message.length
        return counts

    def _exchange(self, recording: _Recording) -> None:
        for key in list(recording.real_receives):
            self._await(recording, key)
        sends = sorted(recording.sends, key=lambda message: message[:3])
        receives = sorted(recording.receives, key=lambda message: message[:3])
        recording.sends, recording.receives = [], []
        if not (dtypes := {message.buffer.dtype for message in sends + receives}):
            return
        if len(dtypes) > 1:
            raise TracingError(f"the messages of one exchange must have one dtype, got {dtypes}")
        [dtype] = dtypes
        pieces = [message.buffer.ravel().value for message in sends]
        rows = call(torch.cat, pieces, 0) if pieces else filled((0,), 0, dtype, self._device)
        incoming, outgoing = self._counts(receives), self._counts(sends)
        packed = pack(TorchArray(rows))
        plan = Collective(torch_dtype(packed.dtype), _by_peer(sends), _by_peer(receives))
        if self._group is None:  # a lone rank receives what it sends
            idle_rounds([[plan]], 0)
        else:
            arguments, shape = (
                (packed.value, incoming, outgoing),
                (sum(incoming), *packed.shape[1:]),
            )
            rows = self._start(recording, "all_to_all_single", arguments, shape, plan)
            rows = unpack(rows, dtype).value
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
