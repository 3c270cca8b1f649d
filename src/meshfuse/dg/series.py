"""The frames, their index for ParaView, the history and the restart file in a run's folder."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from meshfuse.dg import storage
from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.history import History, is_history
from meshfuse.dg.solver import State
from meshfuse.outputs import OutputError, check_output

_RESTART, _INDEX, _HISTORY = "restart.npz", "solution.pvd", "history.csv"
_FRAME = re.compile(r"solution-([0-9]{6,})\.vtu")


def _frame_name(step: int) -> str:
    return f"solution-{step:06}.vtu"


class Series:
    """`label` names the problem. All ranks save and record, and rank 0 calls `claim` first."""

    def __init__(
        self, folder: Path, space: Discretisation, label: str, *, has_history: bool = False
    ) -> None:
        self.folder, self._space, self._label = folder, space, label
        self._stale: set[Path] = set()  # frames of an earlier run, which this one replaces
        self._times: dict[str, float] = {}  # of the frames that stay, by their names
        self._history = History(folder / _HISTORY) if has_history else None
        self._replaces_results = False  # whether the index or the history holds any that must go

    def claim(
        self, state: State, inputs: Sequence[Path | None], restart: Path | None, overwrite: bool
    ) -> None:
        """Refuse a folder with another problem's files, and note the frames that must go.

        The run starts after `state`, so the same problem's frames up to there are its own past.
        The file `restart` is an input, except that a run may go on with the folder's own.
        """
        space, label, own = self._space, self._label, self.folder / _RESTART
        storage.require_storable(space)
        is_resumed = restart is not None and own.exists() and own.samefile(restart)
        other = None
        if own.is_file() and not is_resumed:
            other = storage.other_restart(own, space, label)
        check_output(own, lambda _: other, inputs=inputs, overwrite=overwrite)
        objection = partial(
            storage.other_frame, space=space, label=label, vouched=own.is_file() and not other
        )
        inputs, past = [*inputs, restart], set()
        for frame in sorted(self.folder.iterdir()):
            if name := _FRAME.fullmatch(frame.name):
                check_output(frame, objection, inputs=inputs, overwrite=overwrite)
                if int(name[1]) > state.step or not frame.exists() or objection(frame):
                    self._stale.add(frame)
                else:
                    past.add(frame.name)

        index = self.folder / _INDEX
        times = storage.read_index(index, space, label) if index.is_file() else None
        other = "it is no index of this problem's frames" if times is None else None
        check_output(index, lambda _: other, inputs=inputs, overwrite=overwrite)
        known = {_frame_name(state.step): state.time, **(times or {})}
        self._times = {name: time for name, time in known.items() if name in past}
        self._replaces_results = bool(self._stale or (other and index.exists()))
        if self._history is not None:
            # A CSV file has no place for a stamp, so the index or the restart file vouches for it.
            path = self._history.path
            is_ours = (times is not None or is_resumed) and path.is_file() and is_history(path)
            other = None if is_ours else "nothing shows it to be the history of this problem"
            check_output(path, lambda _: other, inputs=inputs, overwrite=overwrite)
            has_later = self._history.keep_until(state.step) if is_ours else path.exists()
            self._replaces_results |= has_later

    def refuse_inside(self, path: Path) -> None:
        """Refuse another output that would take the name of one of the series' files."""
        target = path.resolve()
        is_ours = target.name in (_RESTART, _INDEX, _HISTORY) or _FRAME.fullmatch(target.name)
        if is_ours and target.parent == self.folder.resolve():
            raise OutputError(
                f"cannot write {str(path)!r}: the run keeps its solution under that name; "
                "choose another"
            )

    def record(self, row: dict[str, Any]) -> None:
        """Add a row to the history. It shows at once, unless that would replace earlier results."""
        if self._history is None or self._space.world.rank:
            return
        self._history.add(row)
        if not self._replaces_results:
            if not (self.folder / _INDEX).exists():
                storage.write_index(self.folder / _INDEX, self._space, self._times, self._label)
            self._history.publish()

    def save(self, state: State) -> None:
        """The restart file comes last: a run that resumes from it never writes this frame again.

        Stale frames go only once the first new one is whole, so an early failure destroys nothing.
        """
        frame = self.folder / _frame_name(state.step)
        storage.write_vtu(frame, self._space, state, label=self._label)
        if self._space.world.rank == 0:
            self._times[frame.name] = state.time
            storage.write_index(self.folder / _INDEX, self._space, self._times, self._label)
            if self._history is not None:
                self._history.publish()
        for stale in self._stale - {frame}:
            stale.unlink(missing_ok=True)
        self._stale.clear()
        storage.write_restart(self.folder / _RESTART, self._space, state, label=self._label)
