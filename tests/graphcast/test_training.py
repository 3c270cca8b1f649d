import shutil
import signal

import numpy as np
import pytest
import torch
import xarray as xr
from support.distributed.ranks import Job
from support.graphcast.runs import (
    FINE_TUNING,
    FROM_SCRATCH,
    die_in_fifth_step,
    train,
    write_settings,
)
from support.graphcast.weather import ERA5, GOLDEN, TASK, build, command, forecast, needs_era5

from meshfuse.graphcast import Checkpoint, Data, InputError, Statistics
from meshfuse.graphcast.training.estimation import estimate_statistics
from meshfuse.graphcast.training.run import Run, learning_rate
from meshfuse.graphcast.training.samples import Samples
from meshfuse.graphcast.training.settings import TrainingSettings, read_settings
from meshfuse.graphcast.training.state import State


def weights(folder):
    stored = Checkpoint.load(folder / "run/checkpoint.npz").weights
    return np.concatenate([stored[name].ravel() for name in sorted(stored)])


@needs_era5
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_lowers_the_loss_on_real_weather(dtype, tmp_path):
    files, names = ERA5 / "era5-3deg-member0.nc", ["geopotential", "temperature"]
    task = {"inputs": names, "targets": names, "levels": [500, 850], "step_hours": 12}
    base = FROM_SCRATCH | {f"task.{key}": value for key, value in task.items()}
    base |= {"data.files": str(files), "data.resolution": 6, "model.width": 16}
    log = train(tmp_path, base, steps=30, batch_size=2, learning_rate=1e-2, dtype=dtype)
    assert log[-1]["loss"] < 0.75 * log[0]["loss"]
    model = tmp_path / "run/checkpoint.npz", tmp_path / "run/stats"
    ours = forecast(tmp_path / "out.nc", "--resolution", 6, inputs=[files], model=model, steps=2)
    assert ours["time"].values.tolist() == [12 * 3600 * 10**9, 24 * 3600 * 10**9]
    assert 200 < ours["temperature"].min() < ours["temperature"].max() < 320


def test_fine_tuning_starts_at_the_golden_loss_and_reports_rmse(golden, tmp_path):
    later = golden.assign_coords(datetime=golden["datetime"] + np.timedelta64(1461, "D"))
    later.to_netcdf(tmp_path / "later.nc")
    held_out = {"validation.files": "later.nc", "validation.every": 3}
    log = train(tmp_path, FINE_TUNING, held_out, rollout=3)
    assert log[0]["loss"] == pytest.approx(54.82968, rel=1e-5)
    assert [record["step"] for record in log if "rmse" in record] == [3, 4]
    assert log[-1]["validation_loss"] < 0.9 * log[0]["loss"]

    model = tmp_path / "run/checkpoint.npz", GOLDEN
    ours = forecast(tmp_path / "out.nc", model=model, inputs=[tmp_path / "later.nc"])
    truth = xr.load_dataset(GOLDEN / "input.nc", decode_timedelta=True)
    error = (ours["temperature"][0, -1] - truth["temperature"][0, -1]).sel(level=500)
    area = np.cos(np.deg2rad(error["lat"])).clip(min=np.tan(np.deg2rad(2.5)) / 2)
    expected = float((error**2).weighted(area).mean()) ** 0.5
    assert log[-1]["rmse"]["temperature@500"] == pytest.approx(expected, rel=1e-3)


def test_a_step_is_clipped_adamw(tmp_path):
    train(tmp_path, FINE_TUNING, steps=2, rollout=3, clip=0.5, weight_decay=0.0, warmup_steps=2)
    model, *sample = build()
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for rate in (5e-4, 1e-3):
        optimiser.zero_grad()
        model.loss(*sample).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
    stored = model.checkpoint().weights
    expected = np.concatenate([stored[name].ravel() for name in sorted(stored)])
    assert np.quantile(abs(weights(tmp_path) - expected), 0.999) < 1e-6


def test_accumulation_equals_a_larger_batch(tmp_path):
    logs = (
        train(tmp_path / "a", FINE_TUNING, batch_size=2),
        train(tmp_path / "b", FINE_TUNING, accumulate=2),
    )
    for together, apart in zip(*logs, strict=True):
        assert together == pytest.approx(apart, rel=1e-4)


def test_the_learning_rate_rises_and_falls():
    training = TrainingSettings(steps=6, warmup_steps=2, learning_rate=2.0)
    expected = [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]
    assert [learning_rate(step, training) for step in range(6)] == pytest.approx(expected)


def test_each_epoch_meets_every_sample_once():
    samples = Samples(Data(GOLDEN / "input.nc", TASK), 1, None, "training")
    epochs = np.reshape(samples.shuffled(7, 0, 30), (10, 3))
    assert (np.sort(epochs) == [0, 1, 2]).all()
    assert len(np.unique(epochs, axis=0)) > 2
    assert samples.shuffled(7, 4, 5) == epochs.ravel()[4:9].tolist()


def test_statistics_from_the_data(golden, tmp_path):
    estimate_statistics(Samples(Data(golden, TASK), 1, None, "training")).save(tmp_path)
    ours, over = Statistics.load(tmp_path), ("batch", "time", "lat", "lon")
    values = golden["geopotential"].astype(np.float64)
    met = values.isel(time=[1, 2, 2, 3, 3, 4])
    np.testing.assert_allclose(ours.mean["geopotential"], met.mean(over), rtol=1e-6)
    np.testing.assert_allclose(ours.stddev["geopotential"], met.std(over), rtol=1e-6)
    changes = values.diff("time").isel(time=slice(1, None))
    np.testing.assert_allclose(ours.diffs_stddev["geopotential"], changes.std(over), rtol=1e-6)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    training = {"steps": 7, "save_every": 3, "warmup_steps": 5, "accumulate": 2, "rollout": 2}
    unbroken = train(tmp_path / "whole", FROM_SCRATCH, **training)
    settings = write_settings(tmp_path / "killed", FROM_SCRATCH, **training)
    statuses, output = Job(1, die_in_fifth_step, settings, torch.get_num_threads()).finish()
    assert statuses == [-signal.SIGKILL], output
    assert State.load(tmp_path / "killed/run/state.npz").step == 3
    assert train(tmp_path / "killed", FROM_SCRATCH, **training) == unbroken
    np.testing.assert_array_equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


def test_a_state_of_version_one_opens_whole(tmp_path):
    """formats/state-1 is a run of `FROM_SCRATCH` after two of four steps. Never write it again."""
    shutil.copytree(GOLDEN.with_name("formats") / "state-1", tmp_path / "run")
    run = Run(read_settings(write_settings(tmp_path, FROM_SCRATCH)))
    stored = dict(np.load(run.folder.state))
    again = State.of(run.model, run.optimiser, run.recipe, run.log)
    for kind, arrays in {"checkpoint:params": again.checkpoint.weights, **again.moments}.items():
        assert len(arrays) == sum(key.startswith(f"{kind}:") for key in stored) > 0
        for name, array in arrays.items():
            np.testing.assert_array_equal(array, stored[f"{kind}:{name}"])
    assert [record["step"] for record in run.steps()] == [3, 4]


def test_another_runs_folder_is_left_alone(tmp_path):
    train(tmp_path, FROM_SCRATCH, steps=1)
    before = (tmp_path / "run/state.npz").read_bytes()
    result = command("train", write_settings(tmp_path, FROM_SCRATCH, {"model.width": 16}))
    assert "model.width from 8 to 16" in result.output
    assert (tmp_path / "run/state.npz").read_bytes() == before

    (tmp_path / "run/state.npz").write_bytes(before[:-9])
    assert "cannot read" in command("train", write_settings(tmp_path, FROM_SCRATCH)).output
    (tmp_path / "run/state.npz").unlink()
    assert "will not replace" in command("train", write_settings(tmp_path, FROM_SCRATCH)).output


def test_overwrite_starts_again_only_where_it_cannot_resume(tmp_path):
    train(tmp_path, FROM_SCRATCH, steps=1)
    result = command("train", write_settings(tmp_path, FROM_SCRATCH, steps=2), "--overwrite")
    assert "resuming after step 1" in result.output
    result = command("train", write_settings(tmp_path, FINE_TUNING, steps=1), "--overwrite")
    assert (result.exit_code, State.load(tmp_path / "run/state.npz").step) == (0, 1)
    ours, given = (Statistics.load(folder) for folder in (tmp_path / "run/stats", GOLDEN))
    assert ours.fingerprint() == given.fingerprint()


def test_two_runs_do_not_share_a_folder(tmp_path):
    first, second = (
        Run(read_settings(write_settings(tmp_path, FROM_SCRATCH, seed=seed))) for seed in (0, 1)
    )
    steps = first.steps()
    next(steps)
    result = command("train", write_settings(tmp_path, FROM_SCRATCH), "--overwrite")
    assert (result.exit_code, "another run is writing" in result.output) == (1, True)
    assert len(list(steps)) == 3
    with pytest.raises(OSError, match="another run wrote"):
        next(second.steps())
    assert State.load(first.folder.state).recipe["training.seed"] == 0


def test_fine_tuning_needs_the_checkpoints_statistics(tmp_path):
    result = command("train", write_settings(tmp_path, FINE_TUNING, {"data.statistics": None}))
    assert (result.exit_code, "set data.statistics" in result.output) == (1, True)
    assert not (tmp_path / "run").exists()


def test_other_statistics_or_weights_are_neither_resumed_with_nor_overwritten(tmp_path):
    train(tmp_path, FINE_TUNING, steps=1)
    shutil.copy(tmp_path / "run/checkpoint.npz", tmp_path / "tuned.npz")
    for change, named in (
        ({"data.statistics": None}, "the statistics from"),
        ({"checkpoint": "tuned.npz"}, "the first weights from"),
        ({"checkpoint": "run/checkpoint.npz"}, "it is the input"),
    ):
        assert named in command("train", write_settings(tmp_path, FINE_TUNING, change)).output
    shutil.copytree(tmp_path / "run/stats", tmp_path / "stats")
    result = command("train", write_settings(tmp_path, FROM_SCRATCH, {"output": "."}))
    assert "mean_by_level.nc': it does not hold this run's statistics" in result.output


def test_the_validations_period_is_not_trained_on(golden, tmp_path):
    times = golden["datetime"].values[0, 0] + np.arange(10) * np.timedelta64(6, "h")
    data = (
        golden.isel(batch=0, time=[*range(5)] * 2).drop_vars("datetime").assign_coords(time=times)
    )
    data.to_netcdf(tmp_path / "long.nc")
    extra = {"data.files": "long.nc", "validation.period": ["2022-01-02", "2022-01-02"]}
    run = Run(read_settings(write_settings(tmp_path, FROM_SCRATCH, extra)))
    assert [f"{time:%d %H}" for _, time in run.samples.windows] == ["01 06", "01 12"]
    assert [f"{time:%d %H}" for _, time in run.held_out.windows] == ["02 06", "02 12"]


def test_bad_data_that_is_met_late_loses_no_step(monkeypatch, tmp_path):
    run, read, calls = Run(read_settings(write_settings(tmp_path, FROM_SCRATCH))), Samples.read, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise InputError("NaN")
        return read(*arguments)

    monkeypatch.setattr(Samples, "read", failing)
    with pytest.raises(InputError):
        list(run.steps())
    assert State.load(run.folder.state).step == 2


def test_a_diverged_run_keeps_its_last_good_state(tmp_path):
    result = command(
        "train",
        write_settings(
            tmp_path, FROM_SCRATCH, learning_rate=1e6, steps=9, weight_decay=1e6, save_every=1
        ),
    )
    assert "diverged at step" in result.output
    assert np.isfinite(weights(tmp_path)).all()


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"training.learning_rat": 1}, "did you mean learning_rate?"),
        ({"model.size": 1}, "model.size is not a setting; the keys are mesh_level"),
        ({"training.steps": None}, "training.steps is missing"),
        ({"training.steps": 0}, "training.steps: input should be greater"),
        ({"training.dtype": "float16"}, "'float16'"),
        ({"model.width": True}, "width cannot be true"),
        ({"task.levels": []}, "the task lists none"),
        ({"training.warmup_steps": 5}, "exceeds steps"),
        ({"model.mesh_level": 30}, "mesh_level must be"),
        ({"task.targets": ["land_sea_mask"]}, "cannot be a target"),
        ({"checkpoint": "c.npz"}, "brings its own"),
        ({"data.files": "*.grib"}, "there is no file"),
        ({"data.period": ["2030-01-01", "2031-01-01"]}, "its period has 0 frames"),
        ({"task.step_hours": 24}, "24 h apart"),
        ({"training.rollout": 4}, "needs 6 frames"),
        ({"training.loss_weights.wind": 2}, "wind"),
        ({"validation.every": 2}, "needs files or a period"),
        ({"validation.period": ["2022-01-02", "2022-01-01"]}, "before it begins"),
        ({"data.precipitation_window": "daily"}, "a number of hours or"),
        ({"bad key": 1}, "is not TOML"),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(extra, named, tmp_path):
    result = command("train", write_settings(tmp_path, FROM_SCRATCH, extra))
    assert (result.exit_code, named in result.output) == (1, True), result.output
    assert not (tmp_path / "run").exists()
