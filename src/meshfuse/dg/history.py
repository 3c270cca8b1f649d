"""A run's CSV table of figures, with a row for each step that is sampled."""

import csv
from pathlib import Path
from typing import Any

from meshfuse.files import drafted

_START = b"step,time,residual"


def is_history(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START


class History:
    """Rows are held back until `publish`. From then on each is appended at once, to be watched."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_published = path, False
        self._rows: list[dict[str, Any]] = []
        self._columns: list[str] = []

    def keep_until(self, step: int) -> bool:
        """Take over the file's rows before that step, and tell whether it has later ones.

        A last line without its end is one that a kill cut short.
        """
        with self.path.open(newline="", encoding="utf-8", errors="replace") as file:
            rows = list(csv.DictReader(line for line in file if line.endswith("\n")))
        rows = [row for row in rows if row["step"].isdecimal() and None not in row]
        self._rows = [row for row in rows if int(row["step"]) < step]
        return any(int(row["step"]) > step for row in rows)

    def add(self, row: dict[str, Any]) -> None:
        if not self._is_published:
            self._rows.append(row)
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def publish(self) -> None:
        """Replace the file. Rows have no values for probes that were added or removed since."""
        if self._is_published or not self._rows:
            return
        self._columns = list(dict.fromkeys(name for row in self._rows for name in row))
        with drafted(self.path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(self._rows)
        self._is_published, self._rows = True, []
