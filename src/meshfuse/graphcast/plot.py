"""Maps of one step of a forecast."""

from pathlib import Path

import numpy as np

from meshfuse.extras import require_extra
from meshfuse.files import check_writable
from meshfuse.graphcast.config import Task
from meshfuse.graphcast.errors import InputError
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.variables import PRECIPITATION, Frame
from meshfuse.outputs import save_figure

_FORMATS = (".png", ".pdf", ".svg", ".jpg")
# The fields to show first, with their units and colours.
_PREFERRED = {
    "2m_temperature": ("K", "RdYlBu_r"),
    "mean_sea_level_pressure": ("Pa", "cividis"),
    "geopotential": ("m²/s²", "viridis"),
    PRECIPITATION: ("m", "YlGnBu"),
}
_LEVEL = 500  # hPa, or the nearest


def check_plot(path: Path) -> None:
    require_extra("graphcast", "matplotlib")
    check_writable(path)
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"the plot's name must end in {', '.join(_FORMATS)}, got {path.name!r}")


def save_plot(path: Path, frame: Frame, task: Task, domain: Domain, title: str, stamp: str) -> None:
    """`stamp` goes into the file's metadata, by which a later run knows its own plot."""
    from matplotlib.figure import Figure

    names = [name for name in dict.fromkeys([*_PREFERRED, *task.targets]) if name in frame][:4]
    columns, rows = min(len(names), 2), (len(names) + 1) // 2
    figure = Figure(figsize=(7 * columns, 3.5 * rows + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for position, name in enumerate(names, 1):
        label, level = name, 0
        if name in domain.upper_air:
            level = int(np.argmin([abs(pressure - _LEVEL) for pressure in task.levels]))
            label += f", {task.levels[level]} hPa"
        units, colours = _PREFERRED.get(name, ("", "viridis"))
        axes = figure.add_subplot(rows, columns, position, aspect="equal")
        values = frame[name][0, level].numpy()
        image = axes.pcolormesh(
            domain.grid.lon, domain.grid.lat, values, cmap=colours, rasterized=True
        )
        axes.set(xticks=range(0, 360, 60), yticks=range(-90, 91, 30), ylim=(-90, 90))
        axes.set(xlabel="°E", ylabel="°N")
        axes.set_title(label, parse_math=False)
        figure.colorbar(image, label=units, shrink=0.8)
    save_figure(figure, path, stamp, dpi=110)
