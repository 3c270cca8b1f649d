"""`results.json`: the current result of each case, with the commit and the card that gave it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from meshfuse.bench.report import JSON_VERSION
from meshfuse.bench.suites import SUITES

Entry = dict[str, Any]  # one of the `results` of `meshfuse bench --json`
Results = dict[tuple[str, str], Entry]  # by suite and case

_UNPUBLISHED = ("harness", "kernels")
_DIGITS = 6


class MergeError(ValueError):
    """A file of results cannot be published."""


def keyed(entries: Iterable[Entry]) -> Results:
    return {(entry["suite"], entry["case"]): entry for entry in entries}


def load(path: Path) -> Results:
    return keyed(json.loads(path.read_bytes())["results"])


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def in_order(results: Results) -> Results:
    """The results as the suites list their cases. Those of a case that is gone are dropped."""
    listed = [(name, row.name) for name, suite in SUITES.items() for row in suite.rows()]
    return {key: _rounded(results[key]) for key in listed if key in results}


def as_text(results: Results) -> str:
    """JSON with a line for each case, so that a diff shows which cases were measured again."""
    lines = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in results.values())
    return f'{{"version": {JSON_VERSION}, "results": [\n{lines}\n]}}\n'


def _card(entry: Entry, machine: dict[str, str]) -> str:
    is_on_cpu = entry["suite"] == "cpu" or entry["case"].endswith(", CPU")
    if is_on_cpu or machine["GPU"] == "none":
        return f"a CPU ({machine['CPU']})"
    return machine["GPU"].partition(",")[0]


def read_run(path: Path, commit: str, card: str | None = None) -> tuple[Results, list[str]]:
    """The results in a file of `meshfuse bench --json`, and the cases that gave no figures."""
    try:
        run = json.loads(path.read_bytes())
    except ValueError as error:
        raise MergeError(f"{path} is not JSON: {error}") from error
    if not isinstance(run, dict) or run.get("version") != JSON_VERSION or "machine" not in run:
        raise MergeError(f"{path} is not a file that `meshfuse bench --json` wrote")
    if run.get("options"):
        raise MergeError(f"{path} was measured with {run['options']}; the docs give the defaults")
    entries, left_out = [], []
    for entry in run["results"]:
        if "failure" in entry or "skipped" in entry:
            left_out.append(f"{entry['suite']}/{entry['case']}")
            continue
        origin = {
            "suite": entry["suite"],
            "case": entry["case"],
            "commit": commit,
            "card": card or _card(entry, run["machine"]),
            "pytorch": ".".join(run["machine"]["PyTorch"].split(".")[:2]),
        }
        entries.append(origin | {k: v for k, v in entry.items() if k not in _UNPUBLISHED})
    return keyed(entries), left_out
