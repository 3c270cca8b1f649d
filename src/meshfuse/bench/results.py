"""What a suite yields for each of its cases."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    case: str
    cells: dict[str, str]  # for the table, by heading
    figures: dict[str, Any]  # for the JSON file
    accurate: bool | None  # None where there is no reference to judge by


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f}"
