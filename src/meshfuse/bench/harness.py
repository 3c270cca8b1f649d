"""Running cases side by side, each in a process of its own.

Compiling takes most of a case's time and needs a core, while timing is short and needs a quiet
machine. So the cases run in waves. Those of a wave compile at once and wait for each other, and
are then checked and timed one at a time. `Job` is the case's side of this, and `Scheduler` has
the rules.
"""

import itertools
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from meshfuse.bench import memory
from meshfuse.bench.cases import Case
from meshfuse.bench.job import Job, Release
from meshfuse.bench.profiling import Kernel
from meshfuse.bench.results import Result
from meshfuse.bench.scheduler import Permit, Scheduler

MOST_JOBS = 16  # by default
_GIB_A_JOB = 4  # of the GPU's memory: a CUDA context and a case's inputs, with room for the turn
_GIB_A_STEP = 20  # few compiled training steps of the suites need more
_SECONDS_TO_EXIT = 10
_COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"


@dataclass(frozen=True)
class Outcome:
    """Either a result, or the traceback of a failure."""

    result: Result | None
    failure: str | None = None
    is_short_of_memory: bool = False
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)
    seconds: float = 0.0  # in the process, with the waiting
    turn_seconds: float = 0.0  # of those, while all other cases were idle


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _share_of_gpu(gibibytes: int) -> int:
    """How many processes fit the GPU if each takes so much."""
    if not torch.cuda.is_available():
        return MOST_JOBS
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return max(round(card.total_memory / 2**30 / gibibytes), 1)


def default_jobs() -> int:
    return min(cores(), _share_of_gpu(_GIB_A_JOB), MOST_JOBS)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the processes that are started inside the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _work(case: Case, job: Job, connection: Connection) -> None:
    """The whole life of a case's process."""
    began, job = time.perf_counter(), replace(job, connection=connection)
    try:
        result = case.measure(job)
        if job.at_once > 1:
            memory.release(compiled_code=True)
    except Exception as error:  # noqa: BLE001 - the command prints the traceback and exits with 1
        connection.send(Outcome(None, traceback.format_exc(), memory.is_shortage(error)))
        return
    ended = time.perf_counter()
    turn = ended - (job.turn_began or ended)
    connection.send(Outcome(result, kernels=job.kernels, seconds=ended - began, turn_seconds=turn))
    # Shutting down takes the CPU and the driver, so it waits until no other case is being timed.
    with suppress(EOFError):
        connection.recv()


def _death(process: BaseProcess) -> Outcome:
    process.join()
    code = process.exitcode or 0
    cause = f"the signal {signal.Signals(-code).name}" if code < 0 else f"the status {code}"
    # Linux ends a process with SIGKILL when the host's memory runs out.
    return Outcome(None, f"The case's process ended with {cause}.\n", cause.endswith("SIGKILL"))


@contextmanager
def _started(cases: Sequence[Case], job: Job) -> Iterator[dict[Connection, BaseProcess]]:
    """A process for each case. They divide the cores between their pools of compile workers."""
    threads = os.environ.get(_COMPILE_THREADS, str(max(cores() // len(cases), 1)))
    context = multiprocessing.get_context("spawn")  # a forked process could not use CUDA
    processes: dict[Connection, BaseProcess] = {}
    try:
        with environment({_COMPILE_THREADS: threads}):
            for case in cases:
                ours, theirs = context.Pipe()
                process = context.Process(target=_work, args=(case, job, theirs))
                process.start()
                theirs.close()
                processes[ours] = process
        yield processes
    except BaseException:
        for running in processes.values():
            running.terminate()
        raise
    finally:
        for connection in processes:
            connection.close()
        for running in processes.values():
            running.join(_SECONDS_TO_EXIT)
            running.kill()


def _run_wave(cases: Sequence[Case], job: Job) -> Iterator[tuple[int, Outcome]]:
    scheduler = Scheduler(len(cases), _share_of_gpu(_GIB_A_STEP))
    with _started(cases, replace(job, at_once=len(cases))) as processes:
        connections, running = list(processes), set(processes)
        while running:
            ready = wait(running)
            for number, connection in enumerate(connections):
                if connection not in ready:
                    continue
                try:
                    message = connection.recv()
                except (EOFError, ConnectionError):
                    message = _death(processes[connection])
                if isinstance(message, Permit):
                    scheduler.ask(number, message)
                elif isinstance(message, Release):
                    scheduler.release(number, message.permit)
                else:
                    if message.failure:  # its memory is free only when the process has ended
                        processes[connection].join(_SECONDS_TO_EXIT)
                    scheduler.finish(number)
                    running.remove(connection)
                    yield number, message
            for number in scheduler.grant():
                with suppress(ConnectionError):  # the next `recv` reports that it has died
                    connections[number].send(None)


def waves(cases: Sequence[Case], jobs: int) -> Iterator[list[int]]:
    """The positions of the cases that run together. Only cases of one size share a wave."""
    order = sorted(range(len(cases)), key=lambda position: cases[position].slots)
    for slots, group in itertools.groupby(order, key=lambda position: cases[position].slots):
        while wave := list(itertools.islice(group, max(jobs // slots, 1))):
            yield wave


def run(cases: Sequence[Case], job: Job, jobs: int) -> Iterator[tuple[int, Outcome]]:
    """Yield each case's position and outcome as it comes. Every case gets a copy of `job`.

    A case that runs out of memory beside others is run again alone, after its wave.
    """
    for wave in waves(cases, jobs):
        again = []
        for number, outcome in _run_wave([cases[position] for position in wave], job):
            if outcome.is_short_of_memory and len(wave) > 1:
                again.append(wave[number])
            else:
                yield wave[number], outcome
        for position in again:
            for _, outcome in _run_wave([cases[position]], job):
                yield position, outcome
