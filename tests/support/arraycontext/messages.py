"""What the ranks of test_exchange.py run, and as much of mpi4py as tracing needs."""

import os
import pickle
import sys
import types
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist

from meshfuse.arraycontext import functions
from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.buffers import HostArray
from meshfuse.arraycontext.exchange import Communicator
from meshfuse.arraycontext.program import Program
from meshfuse.arraycontext.tracing import TracingError
from meshfuse.distributed import LaunchError
from support.arraycontext.traces import DEVICE, Compiled, assert_equal, ours

MPI = types.SimpleNamespace(Request=object, SUM="+", MIN="<", MAX=">", PROD="*", LOR="or")


class FileComm:
    def __init__(self, path, rank=0, size=1):
        self.rank, self.size, self.calls = rank, size, 0
        self.store, self.posted = dist.FileStore(str(path), size), Counter()

    def Get_rank(self):
        return self.rank

    def Get_size(self):
        return self.size

    def allgather(self, value):
        self.calls += 1
        self.store.set(f"{self.calls}/{self.rank}", pickle.dumps(value))
        return [pickle.loads(self.store.get(f"{self.calls}/{rank}")) for rank in range(self.size)]

    def allreduce(self, value, op):
        return {MPI.SUM: sum, MPI.MAX: max}[op](self.allgather(value))

    def _key(self, side, *envelope):
        self.posted[side, envelope] += 1
        return f"{envelope}/{self.posted[side, envelope]}"

    def Isend(self, buffer, peer, tag):
        self.store.set(self._key("to", self.rank, peer, tag), pickle.dumps(buffer.ravel()))
        return types.SimpleNamespace(Wait=lambda: None)

    def Irecv(self, buffer, peer, tag):
        key = self._key("from", peer, self.rank, tag)

        def wait():
            data = pickle.loads(self.store.get(key))
            buffer.flat[: data.size] = data

        return types.SimpleNamespace(Wait=wait)


def on_host(array):
    is_constant = isinstance(array.value, torch.Tensor)
    return array.to_numpy() if is_constant else HostArray(array.shape, array.dtype, array.value)


def on_device(comm, buffer):
    value = comm.received(buffer)
    return ours(buffer) if value is None else TorchArray(value)


def swap(comm, outgoing, tag):
    """As grudge does it. `outgoing` has an array for each neighbour."""
    buffers = {}
    for peer, array in outgoing.items():
        comm.Isend(sent := on_host(array), peer, tag=tag)
        buffers[peer] = np.empty_like(sent)
        comm.Irecv(buffers[peer], peer, tag=tag)
    return {peer: on_device(comm, buffer) for peer, buffer in buffers.items()}


def three_ranks(path, backend):
    sys.modules["mpi4py.MPI"] = MPI
    rank = int(os.environ["RANK"])
    comm = Communicator(FileComm(path, rank, 3), DEVICE)
    data = [np.arange(6.0) + 10 * each for each in range(3)]
    others = [each for each in (2, 0, 1) if each != rank]

    def function(x):
        if rank:  # rank 0 has no part in this exchange
            x = x + swap(comm, {3 - rank: x}, 5)[3 - rank]
        ring = swap(comm, {peer: x[np.arange(rank + peer)] for peer in others}, 6)
        if rank < 2:  # rank 2 has none in this one, and no one reads what it brings
            swap(comm, {1 - rank: x.astype(np.float32)}, 5)
        greatest = comm.allreduce(on_host(functions.greatest(x)), MPI.MAX).on_device()
        return [greatest, *ring.values()]

    compiled = Compiled(function, data[rank], comm=comm, backend=backend)
    assert compiled.rewritten.count("all_to_all_single.default") == 3
    for scale in (1, -2):
        held = [scale * data[0], *[scale * (data[1] + data[2])] * 2]
        greatest, *ring = compiled(scale * data[rank])
        assert_equal(greatest, np.max(held))
        for peer, received in zip(others, ring, strict=True):
            assert_equal(received, held[peer][: rank + peer])

    def partly_constant(x):
        """As on ranks that have no faces of a boundary."""
        own = ours(data[rank])
        mixed = swap(comm, dict.fromkeys(others, x if rank == 1 else own), 6)
        constants = swap(comm, dict.fromkeys(others, own), 6)
        assert all(isinstance(array.value, torch.Tensor) for array in constants.values())
        assert comm.allreduce(rank) == 3
        total = comm.allreduce(on_host(functions.total(x)) if rank == 1 else np.array(rank))
        return [total.on_device(), *[mixed[peer] + constants[peer] for peer in others]]

    compiled = Compiled(partly_constant, data[rank], comm=comm, backend=backend)
    for scale in (0.5, 3):
        total, *sums = compiled(scale * data[rank])
        assert_equal(total, 2 + scale * data[1].sum())
        for peer, result in zip(others, sums, strict=True):
            assert_equal(result, (1 + scale if peer == 1 else 2) * data[peer])
    with pytest.raises(TracingError, match="rank 0 is at its end; rank 1 is at a reduction"):
        Compiled(lambda x: [rank and comm.allreduce(on_host(x))], data[rank], comm=comm)

    assert not compiled.program.is_local
    assert Compiled(lambda x: [-x], data[rank], comm=comm).program.is_local
    if rank == 1:  # which waits for no other
        Program(lambda given: given, [1.0], DEVICE, backend, comm, is_local=True)

    def other_dtype(x):
        passed = swap(comm, {1 - rank: x}, 8)[1 - rank] if rank < 2 else x
        return [passed, comm.allreduce(on_host(x)).on_device()]

    for arrays in ([each * (1 + 2j) for each in data], [each.astype("i2") for each in data]):
        passed, total = Compiled(other_dtype, arrays[rank], comm=comm)(arrays[rank])
        assert_equal(passed, arrays[(1, 0, 2)[rank]])
        assert_equal(total, sum(arrays))

    def uneven(x):
        return list(swap(comm, dict.fromkeys(others, x[: 1 + rank]), 7).values())

    with pytest.raises(TracingError, match="messages do not match"):
        Compiled(uneven, data[rank], comm=comm)
    if rank < 2:
        pair = Communicator(FileComm(f"{path}-pair", rank, 2), torch.device("cpu"))
        with pytest.raises(LaunchError, match="other ranks than the communicator's 2"):
            Compiled(lambda x: [x], data[rank], comm=pair)
