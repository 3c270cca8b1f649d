"""From an MPI communicator to a device and a PyTorch process group over the same ranks."""

import atexit
import os
import socket
import warnings
from typing import Any

import torch
import torch.distributed as dist

from meshfuse import internals
from meshfuse.distributed.launchers import LaunchError, timeout

_stores: Any = dist  # which does not declare them


def choose_device(device: torch.device | str | None, comm: Any = None) -> torch.device:
    """With its index. By default the ranks on a host take its GPUs in turn."""
    if device is None:
        hosts = comm.allgather(socket.gethostname()) if comm else []
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if len(hosts) > 1:
            before = hosts[: comm.Get_rank()].count(socket.gethostname())
            torch.cuda.set_device(before % torch.cuda.device_count())
        device = "cuda"
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, and PyTorch finds no GPU")
    return torch.empty(0, device=device).device


def _meet(comm: Any, is_one_host: bool) -> Any:
    """Rank 0 listens on a free port, and tells the others through MPI."""
    size, store = comm.Get_size(), None
    host = "127.0.0.1" if is_one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
    if comm.Get_rank() == 0:
        with socket.create_server((host if is_one_host else "", 0)) as server:
            port = server.getsockname()[1]
            options = {"wait_for_workers": False, "master_listen_fd": server.detach()}
            store = _stores.TCPStore(host, port, size, True, timeout(), **options)
    host, port = comm.allgather((host, store and store.port))[0]
    return store or _stores.TCPStore(host, port, size, False, timeout())


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def group_of(comm: Any, device: torch.device) -> str:
    """The name of the default process group, which is started if there is none. Collective."""
    rank, size = comm.Get_rank(), comm.Get_size()
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
    hosts, gpus, places = zip(*comm.allgather((socket.gethostname(), gpu, place)), strict=True)
    if not any(places):
        backend = "cpu:gloo,cuda:nccl" if all(gpus) and len(set(gpus)) == size else "gloo"
        if rank == 0 and all(gpus) and backend == "gloo":
            warnings.warn("some ranks share a GPU, so all use Gloo, which is slow", stacklevel=2)
        store = _meet(comm, len(set(hosts)) == 1)
        dist.init_process_group(backend, None, timeout(), size, rank, store)
        atexit.register(_stop)
    elif list(places) != [(each, size) for each in range(size)]:
        raise LaunchError(
            f"torch.distributed is running on other ranks than the communicator's {size}; a "
            "process can compile for one set of ranks only"
        )
    return internals.group_name(None)
