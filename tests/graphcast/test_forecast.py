import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import xarray as xr
from variants import variant_input
from weather import (
    GOLDEN,
    PREDICTIONS,
    TOLERANCE,
    command,
    deviation,
    forecast,
    forecast_arguments,
)

from meshfuse.graphcast import GraphCast


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_the_golden_forecast_in_its_layout(name, tmp_path):
    forecast(tmp_path / name, steps=1)  # which the next run replaces
    ours = forecast(tmp_path / name, "--plot", tmp_path / "map.png")
    assert deviation(ours) < TOLERANCE
    assert {n: v.dtype for n, v in ours.variables.items()} == {
        n: v.dtype for n, v in PREDICTIONS.variables.items()
    }
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in tmp_path.iterdir()} == {name, "map.png"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_two_runs_give_the_same_bits(dtype, tmp_path):
    first, second = (forecast(tmp_path / name, "--dtype", dtype) for name in "ab")
    xr.testing.assert_identical(first, second)
    assert (deviation(first) < TOLERANCE) == (dtype == "float32")


def test_a_memory_limit_brings_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("meshfuse.graphcast.memory._GPU_WORKSPACE", 0)
    result = command(*forecast_arguments(tmp_path / "out.nc", "--max-memory", 0.0021))
    assert "chunks" in result.output
    assert deviation(xr.load_dataset(tmp_path / "out.nc", decode_timedelta=True)) < TOLERANCE


def test_a_start(golden, tmp_path):
    golden.isel(time=[2, 3]).to_netcdf(tmp_path / "late.nc")
    picked = forecast(tmp_path / "a.nc", "--start", "2022-01-01T18:00")
    assert picked.attrs["forecast_reference_time"] == "2022-01-01T18:00:00"
    assert deviation(picked, forecast(tmp_path / "b.nc", inputs=[tmp_path / "late.nc"])) < TOLERANCE


def test_members_are_forecast_each_from_its_own_time(golden, tmp_path):
    both = variant_input("operational", golden)
    both.to_netcdf(tmp_path / "both.nc")
    both.isel(batch=[1]).to_netcdf(tmp_path / "one.nc")
    ours, alone = (forecast(tmp_path / "out", inputs=[tmp_path / n]) for n in ("both.nc", "one.nc"))
    assert deviation(ours.isel(batch=[0])) < TOLERANCE
    assert deviation(ours.isel(batch=[1]), alone) == 0


def test_a_finer_grid_is_regridded_only_on_request(golden, tmp_path):
    finer = golden.reindex(lat=np.arange(-90, 91, 5.0), lon=np.arange(0, 360, 5.0), method="ffill")
    finer.to_netcdf(tmp_path / "fine.nc")
    inputs = [tmp_path / "fine.nc"]
    refusal = command(*forecast_arguments(tmp_path / "out.nc", inputs=inputs))
    assert "trained at 10°" in refusal.output
    assert deviation(forecast(tmp_path / "out.nc", "--resolution", 10, inputs=inputs)) < TOLERANCE


def test_a_field_in_unstated_units_warns(golden, tmp_path):
    golden["mean_sea_level_pressure"] /= 100
    golden.to_netcdf(tmp_path / "hpa.nc")
    result = command(*forecast_arguments(tmp_path / "out.nc", inputs=[tmp_path / "hpa.nc"]))
    assert "Warning: mean_sea_level_pressure lies" in result.output
    assert "Warning" not in command(*forecast_arguments(tmp_path / "out.nc")).output


def test_memory_does_not_grow_with_the_steps(monkeypatch, tmp_path):
    forward, made, alive = GraphCast.forward, [], []

    def watched(*arguments):
        alive.append(sum(reference() is not None for reference in made))
        frame = forward(*arguments)
        made.append(weakref.ref(frame["temperature"]))
        return frame

    monkeypatch.setattr(GraphCast, "forward", watched)
    assert forecast(tmp_path / "out.nc", steps=20).sizes["time"] == 20
    assert max(alive) <= 3


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_a_diverged_run_leaves_the_old_file(name, monkeypatch, tmp_path):
    before, forward = forecast(tmp_path / name), GraphCast.forward
    monkeypatch.setattr(
        GraphCast, "forward", lambda *a: {n: v * 1e20 for n, v in forward(*a).items()}
    )
    result = command(*forecast_arguments(tmp_path / name))
    assert (result.exit_code, "diverged" in result.output) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    xr.testing.assert_identical(xr.load_dataset(tmp_path / name, decode_timedelta=True), before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(number, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    arguments = map(str, forecast_arguments(folder / "out.nc", steps=3000))
    with subprocess.Popen(
        [sys.executable, "-m", "meshfuse", "graphcast", *arguments],
        preexec_fn=lambda: [
            signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)
        ],
    ) as process:
        while process.poll() is None and not any(folder.iterdir()):
            time.sleep(0.05)
        time.sleep(0.3)
        process.send_signal(number)
    assert process.returncode in (-number, 128 + number)
    left = [path.suffix for path in folder.iterdir()]
    assert left == ([".partial"] if number == signal.SIGKILL else [])


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (["--checkpoint", "absent.npz"], "'absent.npz': No such file"),
        (["--checkpoint", GOLDEN / "graph.npz"], "no usable GraphCast checkpoint"),
        (["--stats", "."], "mean_by_level.nc"),
        (["--input", "absent.nc"], "'absent.nc': No such file"),
        (["--output", "absent/out.nc"], "its folder does not exist"),
        (["--output", GOLDEN / "input.nc"], "would overwrite"),
        (["--plot", "map.bmp"], "map.bmp"),
        (["--start", "2022-01-01"], "at 2021-12-31 18:00:00"),
        (["--start", "01/02/2022"], "no ISO time"),
        (["--steps", 0], "--steps"),
        (["--steps", 10**9], "number of steps"),
        (["--max-memory", 1e-6], "needs about"),
        (["--max-memory", -1], "positive"),
        (["--resolution", 7], "divide 180"),
    ],
)
def test_bad_arguments_are_named_before_any_computing(extra, named, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(GraphCast, "forward", None)
    result = command(*forecast_arguments("out.nc", *extra))
    assert result.exit_code in (1, 2)
    assert named in result.output
    assert not any(tmp_path.iterdir())
