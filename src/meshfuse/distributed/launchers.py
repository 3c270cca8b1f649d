"""What a launcher tells each rank through the environment, and where the ranks meet."""

import os
import re
import socket
import struct
import subprocess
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


class _Launcher(NamedTuple):
    """A launcher's name, and the names of the variables that it sets."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""
    job: str = ""  # tells two launches within one scheduler's job apart


def _prefixed(name: str, prefix: str) -> _Launcher:
    suffixes = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return _Launcher(name, *(f"{prefix}_{suffix}" for suffix in suffixes))


_TORCHRUN = _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_FLUX = _Launcher(
    "Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", job="FLUX_JOB_ID"
)
_JSRUN = _prefixed("jsrun", "JSM_NAMESPACE")
_MPICH = _Launcher("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_PALS = _prefixed("Cray PALS", "PMI")._replace(job="PALS_APID")
# With PMIx, PALS does not say how many ranks there are, so the user must.
_PALS_WITH_PMIX = _Launcher(
    "Cray PALS", "PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_APID"
)
_SLURM = _Launcher(
    "Slurm",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",  # not SLURM_NTASKS, which a batch script has without starting any rank
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_STEP_ID",
)

# Innermost first: a launcher inherits the variables of the one that started it. Flux is early
# because any of the later ones may start a Flux instance, whose batch script is no Flux task.
_LAUNCHERS = (
    _TORCHRUN,
    _FLUX,
    _JSRUN,
    _prefixed("Open MPI", "OMPI_COMM_WORLD"),
    _prefixed("MVAPICH", "MV2_COMM_WORLD"),
    _MPICH,  # Intel MPI has the same launcher, Hydra
    _PALS,
    _PALS_WITH_PMIX,
    _SLURM,
)

# These give a rank, and nothing says how many there are: PMIx, Hydra's `-pmi-port`, Cray's `aprun`
# and older MVAPICH.
_LONE_RANKS = ("PMIX_RANK", "PMI_ID", "ALPS_APP_PE", "MPIRUN_RANK")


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


def _first_flux_host(environment: Environment) -> str | None:
    """Flux has no variable for a job's hosts. Older versions lack this command too."""
    command = ["flux", "hostlist", "--nth=0", "local"]
    try:
        host = subprocess.check_output(command, env=environment, text=True, timeout=MEETING_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return host.strip()


def _first_host(launcher: _Launcher, environment: Environment) -> str | None:
    if launcher is _FLUX:
        return _first_flux_host(environment)
    if launcher is _JSRUN:  # hosts and their slots; the first is where jsrun itself runs
        return next(iter(environment.get("LSB_MCPU_HOSTS", "").split()[2:]), None)
    if nodes := environment.get("SLURM_STEP_NODELIST" if launcher is _SLURM else "SLURM_NODELIST"):
        return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]
    if (path := Path(environment.get("PBS_NODEFILE", ""))).is_file():  # not on every host
        return next(iter(path.read_text().split()), None)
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


def _port(launcher: _Launcher, environment: Environment, is_local: bool) -> int:
    """From the job's identity, so that two jobs on one host do not meet."""
    if "MASTER_PORT" in environment:
        return _number(environment, "MASTER_PORT", 1, 1 << 16)
    names = ["SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "PMIX_NAMESPACE"]
    names += [launcher.job] if launcher.job else []
    identity = [environment.get(name, "") for name in names]
    if launcher is _MPICH and is_local:
        identity.append(str(_local_launcher_id(environment)))
    return _PORTS[zlib.crc32(os.fsencode(" ".join(identity))) % len(_PORTS)]


def _is_complete(launcher: _Launcher, environment: Environment) -> bool:
    has_local_rank = launcher is _TORCHRUN or launcher.local_rank in environment
    return has_local_rank and launcher.rank in environment and launcher.size in environment


def _is_imitated(launcher: _Launcher, environment: Environment) -> bool:
    """On a Cray, `srun` and Flux set the variables of PALS as well as their own."""
    if launcher not in (_PALS, _PALS_WITH_PMIX):
        return False
    return any(
        _is_complete(scheduler, environment)
        and environment[scheduler.rank] == environment[launcher.rank]
        and environment[scheduler.size] == environment.get(_PALS.size, environment[launcher.size])
        for scheduler in (_FLUX, _SLURM)
    )


def _is_single_task(launcher: _Launcher, environment: Environment) -> bool:
    """A scheduler's only task may be a shell, in which another launcher has started the ranks."""
    return launcher in (_FLUX, _SLURM) and environment.get(launcher.size) == "1"


def _refuse_incomplete(environment: Environment) -> None:
    """Raise if some variable says that this process is one of several ranks.

    Without the error, each rank would run the whole job alone and write the same files.
    """
    is_only_task = any(_is_single_task(launcher, environment) for launcher in _LAUNCHERS)
    sizes = {launcher.rank: launcher.size for launcher in _LAUNCHERS}
    for name in (*sizes, *_LONE_RANKS):
        if (rank := environment.get(name)) is None:
            continue
        if (size := environment.get(sizes.get(name, ""))) is not None:
            is_alone = size == "1"
        else:  # a batch script is rank 0 of Slurm, and `srun` sets PMIX_RANK for a single task too
            is_alone = is_only_task or name == _SLURM.rank or environment.get(_PALS.size) == "1"
        if not (is_alone and rank == "0"):
            remedy = (
                "set WORLD_SIZE to the number of ranks"
                if name == _PALS_WITH_PMIX.rank and _PALS_WITH_PMIX.local_rank in environment
                else "set RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR on each rank"
            )
            raise LaunchError(
                f"{name}={rank} says that a launcher has started this process, but not all of the "
                f"launcher's other variables are set: {remedy}, or RANK=0 WORLD_SIZE=1 to run alone"
            )


def _read(launcher: _Launcher, environment: Environment) -> Launch:
    size = _number(environment, launcher.size, 1, 1 << 20)
    rank = _number(environment, launcher.rank, 0, size)
    has_local_rank = launcher.local_rank in environment
    local_rank = _number(environment, launcher.local_rank, 0, size) if has_local_rank else rank
    if launcher is _FLUX:
        is_local = environment.get("FLUX_JOB_NNODES") == "1"
    else:
        is_local = size == 1 or environment.get(launcher.local_size) == str(size)
    host = environment.get("MASTER_ADDR") or (
        LOOPBACK if is_local else _first_host(launcher, environment)
    )
    if not host:
        raise LaunchError(
            f"{launcher.name} has started {size} ranks on several hosts; "
            "set MASTER_ADDR on all of them to the host of rank 0"
        )
    port = _port(launcher, environment, is_local)
    return Launch(launcher.name, rank, size, local_rank, host, port)


def detect(environment: Environment) -> Launch | None:
    """None if this process was started on its own, or as a scheduler's only task."""
    for launcher in _LAUNCHERS:
        if (
            _is_complete(launcher, environment)
            and not _is_imitated(launcher, environment)
            and not _is_single_task(launcher, environment)
        ):
            return _read(launcher, environment)
    _refuse_incomplete(environment)
    return None
