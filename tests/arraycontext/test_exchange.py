import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.arraycontext.messages import MPI, FileComm, on_device, on_host, three_ranks
from support.arraycontext.traces import DEVICE, Compiled, assert_equal
from support.distributed.ranks import on_ranks

from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.exchange import Communicator
from meshfuse.arraycontext.program import shrink
from meshfuse.arraycontext.schedule import Collective, idle_rounds
from meshfuse.arraycontext.tracing import TracingError

X = np.arange(6.0)


@pytest.fixture
def comm(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", MPI)
    return Communicator(FileComm(tmp_path / "store"), DEVICE)


def test_three_ranks_exchange_in_their_graphs(tmp_path):
    on_ranks(3, three_ranks, tmp_path / "store", shrink)


def test_messages_match_by_tag_and_then_in_order(comm):
    def function(x):
        for tag, array in ((2, x), (1, 2 * x[:4]), (2, 3 * x)):
            comm.Isend(on_host(array), 0, tag=tag)
        buffers = [np.empty(6), np.empty((2, 3)), np.empty(4)]
        for tag, buffer in zip((2, 2, 1), buffers, strict=True):
            comm.Irecv(buffer, 0, tag=tag)
        return [TorchArray(comm.received(buffer)) for buffer in buffers]

    expected = X, 3 * X.reshape(2, 3), 2 * X[:4]
    for result, array in zip(Compiled(function, X, comm=comm)(X), expected, strict=True):
        assert_equal(result, array)


def test_a_receive_may_come_before_its_send(comm):
    def function(x, view=lambda buffer: buffer):
        request = comm.Irecv(buffer := np.empty(6), 0, tag=1)
        comm.Isend(on_host(2 * x), 0, tag=1)
        request.Wait()
        return [on_device(comm, view(buffer))]

    assert_equal(*Compiled(function, X, comm=comm)(X + 1), 2 * X + 2)
    with pytest.raises(TracingError, match="must go to from_numpy as it is"):
        Compiled(lambda x: function(x, lambda buffer: buffer[:3]), X, comm=comm)


def test_real_buffers_go_to_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", MPI)
    comm = Communicator(real := Mock(), DEVICE)
    assert comm.Isend(X, 1, tag=3) is real.Isend.return_value
    assert comm.Irecv(X, 1, tag=3) is real.Irecv.return_value
    assert comm.allreduce(1.0, MPI.MIN) is real.allreduce.return_value
    assert comm.Dup() is real.Dup.return_value
    real.Irecv.assert_called_once_with(X, 1, tag=3)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda comm, x: np.max(x), TracingError, "can only go to Isend"),
        (lambda comm, x: x > 0, TracingError, "can only go to Isend"),
        (lambda comm, x: np.empty_like(x).on_device(), TracingError, "nothing was received"),
        (lambda comm, x: comm.Irecv(np.empty_like(x)), TracingError, "needs a source and a tag"),
        (lambda comm, x: comm.allreduce(x, MPI.LOR), TracingError, "op must be"),
        (lambda comm, x: comm.Isend(x, 4), ValueError, "no rank 4 among 1"),
        (lambda comm, x: comm.Isend(x, 0), TracingError, "do not match"),
    ],
)
def test_mistakes_are_named(comm, mistake, error, message):
    with pytest.raises(error, match=message):
        Compiled(lambda x: [mistake(comm, on_host(x))], X, comm=comm)


def pair(peer, tag=0, dtype=torch.float64):
    return Collective(dtype, {peer: [(tag, 4)]}, {peer: [(tag, 4)]})


def test_separate_pairs_share_a_round():
    assert [idle_rounds([[pair(rank ^ 1)] for rank in range(4)], at) for at in range(4)] == [[]] * 4


def test_a_rank_attends_the_rounds_in_which_it_has_no_part():
    total = Collective(torch.float64, reduction=("sum", ()))
    plans = [[pair(1), total], [pair(0), pair(2, dtype=torch.int32), total], []]
    plans[2] = [pair(1, dtype=torch.int32), total]
    idle = [idle_rounds(plans, rank) for rank in range(3)]
    assert idle == [[(1, torch.int32)], [], [(0, torch.float64)]]


def test_ranks_that_would_wait_for_ever_are_refused():
    with pytest.raises(TracingError, match="rank 1 is at"):
        idle_rounds([[pair(1, tag=1)], [pair(0, tag=2)]], 0)
