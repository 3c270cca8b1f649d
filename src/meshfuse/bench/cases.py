"""What a suite is made of: named cases that can be listed without running anything."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from meshfuse.bench.job import Job
from meshfuse.bench.results import Result
from meshfuse.extras import MissingExtraError, require_extra

# How many of the `--jobs` a case takes up. Most take one.
COLD_COMPILE = 4  # which leaves it some cores for Inductor's compile workers
WHOLE_MACHINE = sys.maxsize


@dataclass(frozen=True)
class Needs:
    gpu: bool = False
    modules: tuple[str, ...] = ()
    extra: str | None = None  # that installs the modules

    def why_not_installed(self) -> str | None:
        if self.extra is None:
            missing = [name for name in self.modules if find_spec(name) is None]
            return f"this needs {', '.join(missing)}" if missing else None
        try:
            require_extra(self.extra, *self.modules)
        except MissingExtraError as error:
            return str(error)
        return None

    def why_unmet(self) -> str | None:
        if self.gpu and not torch.cuda.is_available():
            return "it needs a GPU, and PyTorch sees none"
        return self.why_not_installed()


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable[[Job], Result]  # runs in another process, so it must be picklable
    needs: Needs = Needs()  # beyond its suite's
    slots: int = 1


@dataclass(frozen=True)
class Summary:
    """A row that is computed from other cases, when all of those have been measured."""

    name: str
    cases: list[str]
    compute: Callable[[list[Result]], Result]
