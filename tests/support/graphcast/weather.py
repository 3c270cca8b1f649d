"""The golden files, and ways to run and judge a model on them."""

import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

from meshfuse import graphcast
from meshfuse.cli.app import app
from meshfuse.graphcast.weights import named_parameters, to_stored
from support import DEVICE

GOLDEN = Path(__file__).parents[2] / "graphcast/golden"
CHECKPOINT = graphcast.Checkpoint.load(GOLDEN / "checkpoint.npz")
STATISTICS = graphcast.Statistics.load(GOLDEN)
PREDICTIONS = xr.load_dataset(GOLDEN / "predictions.nc", decode_timedelta=True)
TASK = CHECKPOINT.task
TOLERANCE = 1e-4

# cfgrib's sample of ERA5, and its first member as netCDF.
ERA5 = Path(os.environ.get("MESHFUSE_ERA5", GOLDEN.parents[3] / "shared/graphcast/era5"))
needs_era5 = pytest.mark.skipif(
    not ERA5.is_dir(), reason="the ERA5 sample is not ours to ship; set MESHFUSE_ERA5 to its folder"
)


def build(data=GOLDEN / "input.nc", checkpoint=CHECKPOINT, device=DEVICE, **options):
    """The model, and the arguments of its loss over all the frames that follow the history."""
    data = graphcast.Data(data, checkpoint.task)
    model = graphcast.GraphCast(checkpoint, STATISTICS, data.domain, **options).to(device)
    history, time = data.history()
    return model, history, time, [data.frame(t) for t in data.times() if t > time]


def deviation(forecast, expected=PREDICTIONS):
    """The largest difference, in standard deviations."""
    xr.align(forecast, expected, join="exact")
    assert {n: v.dims for n, v in forecast.items()} == {n: v.dims for n, v in expected.items()}
    scaled = (abs(forecast[n] - expected[n]) / STATISTICS.stddev[n] for n in expected)
    return np.max([values.max(skipna=False) for values in scaled])


def as_dataset(frames):
    def field(name):
        steps = [frame[name].detach().cpu().numpy() for frame in frames]
        return np.stack(steps, 1).reshape(PREDICTIONS[name].shape)

    return PREDICTIONS.copy(data={name: field(name) for name in PREDICTIONS})


def gradient_errors(model, expected, prefix="grad"):
    errors = []
    for name, parameter in named_parameters(model.backbone).items():
        if (exact := expected.get(f"{prefix}:{name}")) is not None:
            errors.append(np.linalg.norm(to_stored(parameter.grad) - exact) / np.linalg.norm(exact))
    return np.array(errors)


def command(*arguments):
    runner = CliRunner(env={"COLUMNS": "400"})
    return runner.invoke(app, ["graphcast", *map(str, arguments)], catch_exceptions=False)


def forecast_arguments(output, *extra, inputs=(GOLDEN / "input.nc",), steps=3, model=None):
    checkpoint, stats = model or (GOLDEN / "checkpoint.npz", GOLDEN)
    files = [argument for path in inputs for argument in ("--input", path)]
    options = {"--checkpoint": checkpoint, "--stats": stats, "--steps": steps, "--output": output}
    fixed = [part for pair in options.items() if pair[0] not in extra for part in pair]
    return ["forecast", "--no-compile", *fixed, *files, *extra]


def forecast(output, *extra, **options):
    result = command(*forecast_arguments(output, *extra, **options))
    assert result.exit_code == 0, result.output
    return xr.load_dataset(output, decode_timedelta=True)
