"""The frames and the restart file that a run keeps in its folder."""

import re
from functools import partial
from pathlib import Path

from meshfuse.dg import storage
from meshfuse.dg.discretisation import Discretisation
from meshfuse.dg.solver import State
from meshfuse.outputs import OutputError, check_output

_RESTART = "restart.npz"
_FRAME = re.compile(r"solution-([0-9]{6,})\.vtu")


class Series:
    """`label` names the problem. All ranks save, and rank 0 calls `claim` before that."""

    def __init__(self, folder: Path, space: Discretisation, label: str) -> None:
        self.folder, self._space, self._label = folder, space, label
        self._stale: set[Path] = set()  # frames of an earlier run, which this one replaces

    def claim(self, step: int, mesh: Path | None, restart: Path | None, overwrite: bool) -> None:
        """Refuse a folder with another problem's files, and note the frames that must go.

        The run starts after `step`, so the same problem's frames up to there are its own past.
        The file `restart` is an input, except that a run may go on with the folder's own.
        """
        space, label, own = self._space, self._label, self.folder / _RESTART
        storage.require_storable(space)
        is_resumed = restart is not None and own.exists() and own.samefile(restart)
        other = None
        if own.is_file() and not is_resumed:
            other = storage.other_restart(own, space, label)
        check_output(own, lambda _: other, inputs=[mesh], overwrite=overwrite)
        objection = partial(
            storage.other_frame, space=space, label=label, vouched=own.is_file() and not other
        )
        for frame in sorted(self.folder.iterdir()):
            if name := _FRAME.fullmatch(frame.name):
                check_output(frame, objection, inputs=[mesh, restart], overwrite=overwrite)
                if int(name[1]) > step or not frame.exists() or objection(frame):
                    self._stale.add(frame)

    def refuse_inside(self, path: Path) -> None:
        """Refuse another output that would take the name of one of the series' files."""
        target = path.resolve()
        is_ours = target.name == _RESTART or _FRAME.fullmatch(target.name)
        if is_ours and target.parent == self.folder.resolve():
            raise OutputError(
                f"cannot write {str(path)!r}: the run keeps its solution under that name; "
                "choose another"
            )

    def save(self, state: State) -> None:
        """The restart file comes last: a run that resumes from it never writes this frame again.

        Stale frames go only once the first new one is whole, so an early failure destroys nothing.
        """
        frame = self.folder / f"solution-{state.step:06}.vtu"
        storage.write_vtu(frame, self._space, state, label=self._label)
        for stale in self._stale - {frame}:
            stale.unlink(missing_ok=True)
        self._stale.clear()
        storage.write_restart(self.folder / _RESTART, self._space, state, label=self._label)
