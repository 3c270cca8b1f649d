"""Which variables, levels and steps of a forecast are written."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshfuse.graphcast.config import Task, require_whole
from meshfuse.graphcast.data.conventions import ALIASES
from meshfuse.graphcast.errors import InputError, InputWarning, listed


@dataclass(frozen=True)
class Selection:
    variables: Sequence[str] = ()  # by the model's names or ECMWF's; none means all
    levels: Sequence[int] = ()  # in hPa; none means all
    every: int = 1  # steps

    def narrow(self, task: Task, upper_air: frozenset[str]) -> Task:
        """`task` with only the chosen targets and levels, which keep the model's order."""
        names = {alias: name for name in task.targets for alias in ALIASES.get(name, ())}
        names |= {name: name for name in task.targets}
        if unknown := [name for name in self.variables if name not in names]:
            raise InputError(
                f"the model does not predict {listed(unknown)}; choose --variable from "
                f"{listed(sorted(task.targets), 40)}"
            )
        targets = {names[name] for name in self.variables} or set(task.targets)
        if self.levels and not targets & upper_air:
            raise InputError(
                f"--level has no effect on {listed(sorted(targets))}; drop it, or add a "
                "--variable that has levels"
            )
        if unknown_levels := [level for level in self.levels if level not in task.levels]:
            raise InputError(
                f"the model has no level {listed(unknown_levels)} hPa; choose --level from "
                f"{listed(task.levels, 40)}"
            )
        levels = tuple(level for level in task.levels if level in (self.levels or task.levels))
        return replace(task, targets=tuple(sorted(targets)), levels=levels)

    def steps(self, steps: int) -> range:
        """Those that are written, counted from one."""
        require_whole("--write-every", self.every, 1, steps)
        if rest := steps % self.every:
            warnings.warn(
                f"the forecast ends at step {steps - rest}, the last multiple of --write-every",
                InputWarning,
                stacklevel=2,
            )
        return range(self.every, steps + 1, self.every)
