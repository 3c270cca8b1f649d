"""The folder of a training run: what may be replaced in it, and its lock."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from meshfuse.files import remove_drafts
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.statistics import Statistics, read_statistic, stored_files
from meshfuse.outputs import LOCK_NAME, OutputError, check_output, locked, protect_inputs


class Folder:
    """A run looks into it first, and writes only after all checks, with the lock held."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"the output {str(path)!r} is a file, and must be a folder")
        self.path, self.overwrite, self.stats = path, overwrite, path / "stats"
        self.state, self.checkpoint = path / "state.npz", path / "checkpoint.npz"
        self.log = path / "log.jsonl"
        self._results = [self.state, self.checkpoint, self.log]
        self._seen = self._versions()

    def _versions(self) -> list[object]:
        """Files are replaced and never changed, so a new one has a new inode or time."""
        files = [*self._results, *stored_files(self.stats).values()]
        return [file.exists() and (file.stat().st_ino, file.stat().st_mtime_ns) for file in files]

    def require_idle(self) -> None:
        """Tell of another run at once, before the data is read."""
        if (self.path / LOCK_NAME).exists():
            with locked(self.path):
                pass

    def protect(self, inputs: Iterable[Path]) -> None:
        for source in inputs:
            for path in self._results:
                protect_inputs(path, [source])

    def require_unused(self) -> None:
        """For a run that starts at its first step."""
        reason = "it is not of a run that these settings can resume"
        for path in filter(Path.exists, self._results):
            check_output(path, lambda _: reason, overwrite=self.overwrite)

    def _other_statistics(self, statistics: Statistics) -> list[Path]:
        def holds(kind: str, path: Path) -> bool:
            try:
                return read_statistic(path).equals(getattr(statistics, kind))
            except InputError:
                return False

        return [path for kind, path in stored_files(self.stats).items() if not holds(kind, path)]

    def check_statistics(self, statistics: Statistics, inputs: list[Path]) -> None:
        """Equal files stay as they are, so a run may also read its statistics from there."""
        reason = "it does not hold this run's statistics"
        for path in filter(Path.exists, self._other_statistics(statistics)):
            check_output(path, lambda _: reason, inputs=inputs, overwrite=self.overwrite)

    def begin(self, statistics: Statistics) -> None:
        """An overwritten run's weights go first, so they never lie beside other statistics."""
        for path in self._results:
            path.unlink(missing_ok=True)
        if self._other_statistics(statistics):
            statistics.save(self.stats)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.path):
            if self._versions() != self._seen:
                raise OutputError(
                    f"another run wrote to {str(self.path)!r} while this one was starting; "
                    "run the command again, or choose another folder"
                )
            remove_drafts(self.stats)
            yield
