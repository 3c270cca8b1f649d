"""A forecast's file while it is being written, from which a killed run goes on.

The draft is the hidden folder `.NAME.partial` beside the output. It holds the file, and a record of
the entries that are whole. An entry is recorded only after its fields are on the disk.
"""

import json
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from meshfuse.files import write_atomically
from meshfuse.graphcast.errors import InputError, InputWarning, as_os_error, listed
from meshfuse.graphcast.variables import Frame
from meshfuse.graphcast.writing.contents import Contents
from meshfuse.graphcast.writing.formats import NetCDF, Zarr, to_disk, wants_zarr
from meshfuse.outputs import LOCK_NAME, OutputError, locked, read_json_object


class Draft:
    """Making it only looks. `settings` is all that has to be the same for a run to go on."""

    def __init__(
        self, output: Path, contents: Contents, settings: dict[str, str], overwrite: bool
    ) -> None:
        self.output, self.contents, self._settings = output, contents, settings
        self._target = output.resolve()  # a link stays a link
        self.folder = self._target.with_name(f".{self._target.name[:200]}.partial")
        self._data, self._record = self.folder / "forecast", self.folder / "progress.json"
        self._format = Zarr if wants_zarr(output) else NetCDF
        self._written: Counter[int] = Counter()  # how many leads of each entry
        if (self.folder / LOCK_NAME).exists():
            with locked(self.folder):  # to tell of another run before the model is built
                pass
        self._seen = self._read_record()
        # For each entry that is whole, the checksum of its input.
        self.finished = self._resumable(overwrite)

    def _read_record(self) -> dict[str, dict[str, str]]:
        is_there = self._record.exists() and self._data.exists()
        return read_json_object(self._record) if is_there else {}

    def _resumable(self, overwrite: bool) -> dict[int, str]:
        finished, before = self._seen.get("finished", {}), self._seen.get("settings", {})
        changed = [key for key, value in self._settings.items() if before.get(key) != value]
        if finished and changed and not overwrite:
            raise OutputError(
                f"{str(self.folder)!r} holds {len(finished)} finished forecasts of a run that "
                f"differs in {listed(changed)}; repeat that run's command to complete it, choose "
                "another output, or give --overwrite"
            )
        return {} if changed else {int(entry): checksum for entry, checksum in finished.items()}

    def keep_unchanged(self, checksum_of: Callable[[int], str]) -> None:
        """Forget the entries whose input has changed, so that they are forecast again."""
        self.finished = {e: old for e, old in self.finished.items() if checksum_of(e) == old}

    def _require_room(self) -> None:
        needed = self.contents.bytes * (1 - len(self.finished) / len(self.contents.starts))
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise InputError(
                f"the forecast takes {needed / 2**30:,.1f} GiB, and the disk of "
                f"{str(self.output)!r} has {free / 2**30:,.1f} free; write less, with --variable, "
                "--level or --write-every"
            )

    def _save_record(self) -> None:
        record = {"settings": self._settings, "finished": self.finished}
        write_atomically(self._record, json.dumps(record))

    def _clear(self) -> None:
        """The record goes first, so that it never speaks of fields that are gone."""
        self._record.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != LOCK_NAME:
                path.unlink()

    def _publish(self) -> None:
        if self._data.is_file():
            to_disk([self._data])
        elif self._target.exists():  # folders cannot be swapped in one step
            self._target.rename(self.folder / "replaced")
        self._data.replace(self._target)
        self.finished = {}  # so that the folder is removed

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Hold the lock. Afterwards the folder stays only if it holds a finished entry."""
        try:
            with locked(self.folder):
                if self._read_record() != self._seen:
                    raise OutputError(
                        f"another run wrote to {str(self.output)!r} while this one was starting; "
                        "run the command again, or choose another output"
                    )
                try:
                    yield
                finally:
                    if not self.finished:
                        self._clear()
                    else:
                        warnings.warn(
                            f"{len(self.finished)} finished forecasts are kept in "
                            f"{str(self.folder)!r}; repeat the command to go on from them",
                            InputWarning,
                            stacklevel=2,
                        )
        finally:
            if self.folder.is_dir() and not any(self.folder.iterdir()):
                self.folder.rmdir()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The output appears when the block ends without error."""
        with self._claimed():
            if not self.finished:
                self._clear()
            self._require_room()
            self._save_record()
            with as_os_error(self.output):
                if not self.finished:
                    self._format.create(self._data, self.contents)
                self._file = self._format(self._data)
            with closing(self):
                yield
            self._publish()

    def close(self) -> None:
        with as_os_error(self.output):
            self._file.close()

    def write(self, entry: int, lead: int, frame: Frame) -> list[Path] | None:
        """`frame` is a batch of one on the CPU. If the entry is now whole, returns its files."""
        axes, names = self.contents.axes, self.contents.task.targets
        place, leads = axes.place(entry, lead), len(self.contents.steps)
        with as_os_error(self.output):
            for name in names:
                array = self._file.arrays[name]
                array[place] = frame[name].numpy().reshape(array.shape[len(place) :])
            self._written[entry] += 1
            if self._written[entry] < leads:
                return None
            return self._file.flush(names, [axes.place(entry, at) for at in range(leads)])

    def record(self, entry: int, files: list[Path], checksum: str) -> None:
        """Note a whole entry. This waits for the disk, and may run beside `write`."""
        to_disk(files)
        self.finished[entry] = checksum
        self._save_record()

    def read(self, entry: int, lead: int) -> Frame:
        place, shape = self.contents.axes.place(entry, lead), self.contents.domain.grid.shape
        return {
            name: torch.tensor(self._file.arrays[name][place]).view(1, -1, *shape)
            for name in self.contents.task.targets
        }
