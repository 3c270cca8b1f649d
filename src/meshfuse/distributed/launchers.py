"""What a launcher tells each rank through the environment, and where the ranks meet."""

import os
import re
import socket
import struct
import zlib
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

Environment = Mapping[str, str]

# How long a rank waits for the others at a collective. One may still be compiling.
TIMEOUT_SECONDS = 1800
MEETING_SECONDS = 120
LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29000)  # below those that the system hands out, and PyTorch's default


class LaunchError(RuntimeError):
    """The ranks could not be brought together."""


class _Variables(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


# Innermost first: a launcher inherits the variables of the one that started it.
_LAUNCHERS = {
    "torchrun": _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "jsrun": _Variables(*(f"JSM_NAMESPACE_{name.upper()}" for name in _Variables._fields)),
    "Open MPI": _Variables(*(f"OMPI_COMM_WORLD_{name.upper()}" for name in _Variables._fields)),
    "MPICH": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Not SLURM_NTASKS, which a batch script has without starting any rank.
    "Slurm": _Variables(
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
    ),
}


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    host: str  # of rank 0
    port: int


def _number(environment: Environment, name: str, low: int, stop: int) -> int:
    text = environment[name].strip()
    if not (text.isdecimal() and low <= int(text) < stop):
        raise LaunchError(f"{name} must be a whole number from {low} to {stop - 1}, got {text!r}")
    return int(text)


def timeout() -> timedelta:
    given = {"MESHFUSE_TIMEOUT": str(TIMEOUT_SECONDS), **os.environ}
    return timedelta(seconds=_number(given, "MESHFUSE_TIMEOUT", 1, 10**8))


def meeting_timeout() -> timedelta:
    return min(timeout(), timedelta(seconds=MEETING_SECONDS))


def _first_host(launcher: str, environment: Environment) -> str | None:
    if launcher == "jsrun":  # hosts and their slots; the first is where jsrun itself runs
        return next(iter(environment.get("LSB_MCPU_HOSTS", "").split()[2:]), None)
    if nodes := environment.get("SLURM_STEP_NODELIST" if launcher == "Slurm" else "SLURM_NODELIST"):
        return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]
    if path := environment.get("PBS_NODEFILE"):
        return next(iter(Path(path).read_text().split()), None)
    return next(iter(environment.get("LSB_MCPU_HOSTS", "").split()), None)


def _local_launcher_id(environment: Environment) -> int:
    """MPICH names no job. Its ranks on one host hold sockets that one process made."""
    if "PMI_FD" in environment and hasattr(socket, "SO_PEERCRED"):
        try:
            with socket.fromfd(int(environment["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as s:
                credentials = s.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return struct.unpack("3i", credentials)[0]
        except OSError:  # a wrapper has closed it, and the parent is the next best
            pass
    return os.getppid()


def _port(launcher: str, environment: Environment, is_local: bool) -> int:
    """From the job's identity, so that two jobs on one host do not meet."""
    if "MASTER_PORT" in environment:
        return _number(environment, "MASTER_PORT", 1, 1 << 16)
    names = ["SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "PMIX_NAMESPACE"]
    names += ["SLURM_STEP_ID"] * (launcher == "Slurm")
    identity = [environment.get(name, "") for name in names]
    if launcher == "MPICH" and is_local:
        identity.append(str(_local_launcher_id(environment)))
    return _PORTS[zlib.crc32(" ".join(identity).encode()) % len(_PORTS)]


def detect(environment: Environment) -> Launch | None:
    """None if this process was started on its own."""
    for launcher, names in _LAUNCHERS.items():
        needed = names[:2] if launcher == "torchrun" else names[:3]
        if not all(name in environment for name in needed):
            continue
        size = _number(environment, names.size, 1, 1 << 20)
        rank = _number(environment, names.rank, 0, size)
        has_local_rank = names.local_rank in environment
        local_rank = _number(environment, names.local_rank, 0, size) if has_local_rank else rank
        is_local = size == 1 or environment.get(names.local_size) == str(size)
        host = environment.get("MASTER_ADDR") or (
            LOOPBACK if is_local else _first_host(launcher, environment)
        )
        if not host:
            raise LaunchError(
                f"{launcher} has started {size} ranks on several hosts; "
                "set MASTER_ADDR on all of them to the host of rank 0"
            )
        return Launch(
            launcher, rank, size, local_rank, host, _port(launcher, environment, is_local)
        )
    return None
