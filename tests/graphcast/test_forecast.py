import os
import signal
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from support.distributed.ranks import Job
from support.graphcast.series import interruptible
from support.graphcast.variants import variant_input
from support.graphcast.weather import (
    CHECKPOINT,
    GOLDEN,
    PREDICTIONS,
    TOLERANCE,
    command,
    deviation,
    forecast,
    forecast_arguments,
)

from meshfuse.graphcast import GraphCast
from meshfuse.outputs import figure_objection, save_figure


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_the_golden_forecast_in_its_layout(name, tmp_path):
    forecast(tmp_path / name, steps=1)  # which the next run replaces
    ours = forecast(tmp_path / name, "--plot", tmp_path / "map.png")
    assert deviation(ours) < TOLERANCE
    added = {"forecast_reference_time", "valid_time"}
    assert {n: v.dtype for n, v in ours.drop_vars(added).variables.items()} == {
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
    ours, alone = (forecast(tmp_path / n, inputs=[tmp_path / f"{n}.nc"]) for n in ("both", "one"))
    assert (ours["forecast_reference_time"].values == both["datetime"].values[:, 1]).all()
    assert deviation(ours.isel(batch=[0])) < TOLERANCE
    assert deviation(ours.isel(batch=[1]), alone) == 0


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_each_start_is_forecast_for_each_member_and_labelled(name, golden, tmp_path):
    members = [golden.assign(temperature=golden["temperature"] + shift) for shift in (1, 0)]
    ensemble = xr.concat(members, "batch", "minimal").assign_coords(number=("batch", [7, 3]))
    ensemble.to_netcdf(tmp_path / "in.nc")
    starts = "--start", "2022-01-01T12:00", "--start", "2022-01-01T06:00"
    forecast(tmp_path / name, *starts, inputs=[tmp_path / "in.nc"], steps=1)
    ours = forecast(tmp_path / name, *starts, inputs=[tmp_path / "in.nc"])
    assert ours["member"].values.tolist() == [7, 3, 7, 3]
    assert ours["forecast_reference_time"].dt.hour.values.tolist() == [12, 12, 6, 6]
    assert [deviation(ours.isel(batch=[at])) < TOLERANCE for at in range(4)] == [0, 0, 0, 1]


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_only_the_same_forecast_is_replaced_without_overwrite(name, golden, tmp_path):
    path = tmp_path / name

    def save(data, **options):
        options |= {"zarr_format": 2} if path.suffix == ".zarr" else {}
        (data.to_zarr if path.suffix == ".zarr" else data.to_netcdf)(path, **options)

    def refusal(*extra, **options):
        result = command(*forecast_arguments(path, *extra, **options))
        assert (result.exit_code, "--overwrite" in result.output) == (1, True)
        return result.output

    save(golden)
    assert "it is no forecast" in refusal()
    forecast(path, "--overwrite", steps=1)
    assert "another start, 2022-01-01T06:00" in refusal("--start", "2022-01-01T12:00")
    weights = {key: 2 * values for key, values in CHECKPOINT.weights.items()}
    replace(CHECKPOINT, weights=weights).save(tmp_path / "other.npz")
    assert "another model's" in refusal(model=(tmp_path / "other.npz", GOLDEN))
    save(golden.drop_dims("time"), mode="a", group="archive")
    assert "holds other data" in refusal()


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg", "jpg"])
def test_a_plot_is_known_again_by_its_stamp(suffix, tmp_path):
    from matplotlib.figure import Figure

    save_figure(Figure(), path := tmp_path / f"map.{suffix}", "meshfuse test 1")
    assert figure_objection("meshfuse test 1")(path) is None
    result = command(*forecast_arguments(tmp_path / "out.nc", "--plot", path))
    assert "it is no earlier plot" in result.output


def test_a_coarser_grid_is_used_only_on_request(tmp_path):
    refusal = command(*forecast_arguments(tmp_path / "out.nc", "--resolution", 20))
    assert (refusal.exit_code, "give --any-resolution" in refusal.output) == (1, True)
    assert forecast(tmp_path / "out.nc", "--resolution", 20, "--any-resolution").sizes["lon"] == 18


def test_a_finer_grid_is_regridded_only_on_request(golden, tmp_path):
    finer = golden.reindex(lat=np.arange(-90, 91, 5.0), lon=np.arange(0, 360, 5.0), method="ffill")
    finer.to_netcdf(tmp_path / "fine.nc")
    inputs = [tmp_path / "fine.nc"]
    refusal = command(*forecast_arguments(tmp_path / "out.nc", inputs=inputs))
    assert "trained at 10°" in refusal.output
    assert deviation(forecast(tmp_path / "out.nc", "--resolution", 10, inputs=inputs)) < TOLERANCE


def test_a_field_in_unstated_units_is_refused(golden, tmp_path):
    golden["mean_sea_level_pressure"] /= 100
    golden.to_netcdf(tmp_path / "hpa.nc")
    result = command(*forecast_arguments(tmp_path / "out.nc", inputs=[tmp_path / "hpa.nc"]))
    assert (result.exit_code, "hpa.nc' lies 111 standard" in result.output) == (1, True)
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
    job = Job(1, interruptible, *forecast_arguments(folder / "out.nc", steps=3000))
    while job.ranks[0].is_alive() and not any(folder.iterdir()):
        time.sleep(0.05)
    time.sleep(0.3)
    os.kill(job.ranks[0].pid, number)
    [status], output = job.finish()
    assert status in (-number, 128 + number), output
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
        (["--output", GOLDEN / "input.nc"], "it is the input"),
        (["--output", "a.png", "--plot", "a.png"], "its own name"),
        (["--steps", 1, "--steps", 2], "it is given 2 times"),
        (["--precipitation-window", "0"], "a number of hours"),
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


def test_a_plot_of_the_first_release_is_known_by_its_forecast(tmp_path):
    output, plot = tmp_path / "out.nc", tmp_path / "map.png"
    earlier = forecast(output, steps=1)
    arguments = forecast_arguments(output, "--plot", plot, steps=1)
    plot.write_text("unstamped")
    assert "no earlier plot" in command(*arguments).output
    del earlier.attrs["weights_checksum"]
    earlier.to_netcdf(output)
    os.utime(plot, (0, output.stat().st_mtime + 60))
    assert "no earlier plot" in command(*arguments).output
    os.utime(plot, (0, output.stat().st_mtime - 1))
    assert command(*arguments).exit_code == 0
    assert plot.read_bytes().startswith(b"\x89PNG")
