"""From a launcher's environment to a process group, a device and a cache for each rank."""

import functools
import os
import socket
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from meshfuse import internals
from meshfuse.distributed.faults import Watch
from meshfuse.distributed.launchers import Launch, LaunchError, detect, meeting_timeout, timeout
from meshfuse.distributed.world import World

_stores: Any = dist  # which does not declare them


def _choose_device(launch: Launch) -> torch.device:
    """A scheduler may show each rank its own GPU alone."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@functools.cache
def _server(launch: Launch) -> Any:
    """Kept for as long as the process, so that no rank can meet one that is closing."""
    is_ours = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return _stores.TCPStore(launch.host, launch.port, launch.size, is_ours, meeting_timeout())


def _meet(launch: Launch, device: torch.device) -> tuple[Any, list[list[str]]]:
    """The store, and each rank's host and device."""
    gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
    try:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = _stores.PrefixStore(f"meshfuse/{attempt}", _server(launch))
        store.set_timeout(meeting_timeout())  # an earlier start has raised it
        visit = store.add(f"visits/{launch.rank}", 1)  # a program may start more than once
        store = _stores.PrefixStore(str(visit), store)
        store.set(f"rank/{launch.rank}", f"{socket.gethostname()} {gpu}")
        places = store.multi_get([f"rank/{rank}" for rank in range(launch.size)])
    except dist.DistError as error:
        raise LaunchError(
            f"the {launch.size} ranks of {launch.launcher} did not meet at {launch.host}:"
            f"{launch.port}, which MASTER_ADDR and MASTER_PORT set: {str(error).splitlines()[0]}"
        ) from error
    return store, [place.decode().split() for place in places]


def _backend(launch: Launch, places: list[list[str]]) -> str:
    gpus = [gpu for _, gpu in places]
    if "cpu" in gpus:
        return "gloo"
    if len(set(gpus)) == len(gpus):
        return "cpu:gloo,cuda:nccl"
    if launch.rank == 0:
        warnings.warn("some ranks share a GPU, so all use Gloo, which is slow", stacklevel=2)
    return "gloo"


def _settle(rank: int, ranks_here: int) -> None:
    """PyTorch's caches are safe to share, but their locks would make ranks wait."""
    if "OMP_NUM_THREADS" not in os.environ:
        share = max((os.cpu_count() or 1) // ranks_here, 1)
        torch.set_num_threads(min(torch.get_num_threads(), share))
    if rank:
        own = f"rank-{rank}"
        folders = {"TORCHINDUCTOR_CACHE_DIR": internals.compile_cache_folder()}
        folders["TRITON_CACHE_DIR"] = os.environ.get("TRITON_CACHE_DIR", "")
        for name, folder in folders.items():
            if folder and own not in Path(folder).parts:
                os.environ[name] = str(Path(folder, own))


def _describe(error: BaseException, plain: tuple[type[Exception], ...]) -> str | None:
    if isinstance(error, SystemExit):
        return f"it was told to stop, or exited ({error.code})" if error.code else None
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, plain):
        return str(error)
    return "".join([f"{type(error).__name__}\n", *traceback.format_exception(error)]).rstrip()


@contextmanager
def joined(*plain: type[Exception]) -> Iterator[World]:
    """`start`, where errors of the types `plain` are shown without a traceback."""
    if dist.is_available() and dist.is_initialized():
        yield World(dist.get_rank(), dist.get_world_size(), group=dist.group.WORLD)
        return
    if (launch := detect(os.environ)) is None or launch.size == 1:
        yield World()
        return
    device = _choose_device(launch)
    store, places = _meet(launch, device)
    hosts = [host for host, _ in places]
    _settle(launch.rank, hosts.count(hosts[launch.rank]))
    watch = Watch(launch, store, hosts)
    try:
        # NCCL reads the store at the first collective, for which a rank may be late from compiling.
        # `init_process_group` leaves the time-out of a store that it is given as it is.
        store.set_timeout(timeout())
        backend = _backend(launch, places)
        dist.init_process_group(backend, None, timeout(), launch.size, launch.rank, store)
        sharing = places.count(places[launch.rank])
        yield World(launch.rank, launch.size, device, dist.group.WORLD, sharing)
    except BaseException as error:
        if not watch.end(_describe(error, plain)):
            raise SystemExit(1) from error
        dist.destroy_process_group()
        raise
    if not watch.end(None):
        raise SystemExit(1)
    dist.destroy_process_group()


def start() -> AbstractContextManager[World]:
    """Join the ranks that a launcher has started, for the length of a `with` block.

    If any rank raises an error or is killed, the cause is printed once and all exit with a failure.
    Without a launcher the world has one rank, and a process group that exists is used as it is.
    """
    return joined()
