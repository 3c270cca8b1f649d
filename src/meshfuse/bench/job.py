"""A case's side of the harness: how it gets ready, and waits for its turn."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.bench import memory
from meshfuse.bench.profiling import Kernel, kernels_by_time
from meshfuse.bench.scheduler import Permit
from meshfuse.diagnostics.measure import Step

T = TypeVar("T")


class Release(NamedTuple):
    permit: Permit


@dataclass
class Job:
    """What the function of a case is given. `Job()` runs a case in this process, with no waiting.

    A case builds its inputs, calls `prepare`, and then checks and times its steps. It has the
    machine to itself from the end of `prepare` until it returns.
    """

    options: dict[str, Any] = field(default_factory=dict)  # Inductor's, for both compilers
    wants_profile: bool = False
    at_once: int = 1  # the number of cases that are running, with this one
    connection: Connection | None = None  # to the process that grants permits
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)  # by variant
    turn_began: float | None = None  # by `time.perf_counter`

    def prepare(
        self, steps: Mapping[str, Step], arguments: Iterable[Tensor] = ()
    ) -> dict[str, float]:
        """Compile the steps, run each once, and wait for the turn. Returns the seconds of each.

        The first run compiles our Triton kernels and lets Inductor tune its own.
        """
        seconds = dict.fromkeys(steps, 0.0)

        def timed(name: str, step: Step) -> None:
            began = time.perf_counter()
            step()
            seconds[name] += time.perf_counter() - began

        with (
            internals.eager_backward_compilation(),
            internals.autotuning_within(lambda: self._holding(Permit.AUTOTUNING)),
        ):
            for name, step in steps.items():
                timed(name, partial(internals.compile_without_running, step))
                memory.release()
                self.when_memory_allows(partial(timed, name, step))
        self.wait_for_turn(arguments)
        return seconds

    def wait_for_turn(self, arguments: Iterable[Tensor] = ()) -> None:
        """The `arguments` wait on the host, leaving the GPU's memory to the case before."""
        with memory.parked(t for t in arguments if t.is_cuda and self.at_once > 1):
            self._ask(Permit.TURN)
            self.turn_began = time.perf_counter()

    def when_memory_allows(self, step: Callable[[], T]) -> T:
        """Run a step before the turn: beside a few others, or alone if memory is then short."""
        with self._holding(Permit.STEP):
            try:
                result = step()
            except RuntimeError as error:
                if self.at_once == 1 or not memory.is_shortage(error):
                    raise
            else:
                memory.release()
                return result
            memory.release()  # after the handler, whose traceback holds the step's tensors
        with self._holding(Permit.LARGE_STEP):
            result = step()
            memory.release()
        return result

    def profile(self, steps: Mapping[str, Step], device: torch.device) -> None:
        """Note the kernels of stock's step and ours, if they were asked for.

        Call this after the timing, since the profiler slows every later launch.
        """
        if self.wants_profile:
            compiled = (name for name in ("ours", "stock") if name in steps)
            self.kernels = {name: kernels_by_time(steps[name], device) for name in compiled}

    def _ask(self, permit: Permit) -> None:
        if self.connection is not None:
            self.connection.send(permit)
            self.connection.recv()

    @contextmanager
    def _holding(self, permit: Permit) -> Iterator[None]:
        self._ask(permit)
        try:
            yield
        finally:
            if self.connection is not None:
                self.connection.send(Release(permit))
