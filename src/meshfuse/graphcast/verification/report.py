"""Scores as a JSON document, as a table, and as curves over the lead time."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from meshfuse.graphcast.verification.comparison import Scores
from meshfuse.outputs import save_figure

Report = dict[str, Any]

VERSION = 1
_TITLES = {"rmse": "RMSE", "bias": "bias", "acc": "ACC"}
_COLUMNS = 8  # leads in the table
_PLOTTED = 8  # fields in the plot
# These fields are plotted first, as in WeatherBench 2's scorecards.
_HEADLINES = (
    *("geopotential@500", "temperature@850", "specific_humidity@700", "u_component_of_wind@850"),
    *("2m_temperature", "mean_sea_level_pressure", "10m_u_component_of_wind"),
    "total_precipitation_6hr",
)


def as_report(variables: Sequence[Scores], leads: pd.TimedeltaIndex, source: str) -> Report:
    """A score that does not exist is None, since JSON has no NaN."""
    hours = [int(h) if h.is_integer() else h for h in (leads / pd.Timedelta(hours=1)).tolist()]
    report: Report = {"version": VERSION, "source": source, "lead_hours": hours}
    for scores in variables:
        for level, key in enumerate(scores.keys):
            report.setdefault("units", {})[key] = scores.units
            report.setdefault("count", {})[key] = scores.counts.tolist()
            for name, values in scores.values.items():
                row = [value if math.isfinite(value) else None for value in values[level].tolist()]
                report.setdefault(name, {})[key] = row
    return report


def table(report: Report) -> Iterator[str]:
    """The lines of a table for each field, at leads that are evenly spread and end at the last."""
    leads = report["lead_hours"]
    places = range(len(leads) - 1, -1, -math.ceil(len(leads) / _COLUMNS))[::-1]
    headings = {key: f"{key} ({units})" if units else key for key, units in report["units"].items()}
    width = max(map(len, [*headings.values(), "  RMSE of persistence"]))

    def line(label: str, values: Sequence[float | None], form: str) -> str:
        cells = ("-" if values[at] is None else form.format(values[at]) for at in places)
        return label.ljust(width) + "".join(cell.rjust(11) for cell in cells)

    for key, heading in headings.items():
        yield line(heading, leads, "{:g} h")
        for name, title in _TITLES.items():
            if key in report.get(name, {}):
                yield line(f"  {title}", report[name][key], "{:.4g}")
                yield line(
                    f"  {title} of persistence", report[f"persistence_{name}"][key], "{:.4g}"
                )


def save_curves(path: Path, report: Report) -> None:
    """A row for each of the first fields, and a column for each score."""
    from matplotlib.figure import Figure

    ranked = dict.fromkeys([*_HEADLINES, *report["rmse"]])
    keys = [key for key in ranked if key in report["rmse"]][:_PLOTTED]
    names = [name for name in _TITLES if name in report]
    figure = Figure(figsize=(4.5 * len(names), 2.4 * len(keys) + 0.4), layout="constrained")
    panels = figure.subplots(len(keys), len(names), squeeze=False)
    styles = {"forecast": ("", "C0.-"), "persistence": ("persistence_", "C7.--")}
    for key, row in zip(keys, panels, strict=True):
        for name, axes in zip(names, row, strict=True):
            if key not in report[name]:
                axes.set_axis_off()
                continue
            for label, (prefix, style) in styles.items():
                values = np.array(report[prefix + name][key], float)
                axes.plot(report["lead_hours"], values, style, label=label)
            units = "" if name == "acc" else report["units"][key]
            axes.set_title(key, parse_math=False)
            axes.set_xlabel("lead time (h)")
            axes.set_ylabel(_TITLES[name] + (f" ({units})" if units else ""), parse_math=False)
            axes.grid(alpha=0.3)
    panels[0, 0].legend()
    save_figure(figure, path, report["source"], dpi=110)
