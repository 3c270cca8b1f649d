"""The commands on several ranks give one rank's files."""

import json
import time
from pathlib import Path

import meshio
import numpy as np
import pytest
import xarray as xr
from support import slow
from support.distributed import programs
from support.distributed.ranks import Job, command, on_ranks
from support.graphcast.weather import GOLDEN, TOLERANCE, deviation, forecast, forecast_arguments
from typer.testing import CliRunner

from meshfuse import dg
from meshfuse.cli.app import app
from meshfuse.graphcast import Schedule
from meshfuse.graphcast.training.state import State


def run(size, *arguments):
    if size > 1:
        return on_ranks(size, command, *arguments)
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def solve(size, folder, *flags):
    files = "--output", folder, "--summary", folder / "s.json"
    run(size, "dg", "run", "--case=vortex", "--order=2", "--no-compile", *files, *flags)
    return dict(np.load(folder / "restart.npz")), json.loads((folder / "s.json").read_text())


@pytest.mark.parametrize(
    ("size", "domain"), [(2, "--box=3 --dim=3"), (3, "--box=1"), (4, "--box=5"), (3, "--mesh")]
)
def test_dg_and_its_restart_on_other_ranks(size, domain, tmp_path):
    flags = domain.split()
    if domain == "--mesh":
        box, flags = dg.box(3, 3), ["--mesh", tmp_path / "box.msh"]
        meshio.Mesh(box.vertices, [("tetra", box.elements)]).write(flags[1], "gmsh22")
    (one, figures), many = solve(1, tmp_path / "one", *flags, "--steps=4"), tmp_path / "many"
    solve(size, many, *flags, "--steps=2")
    again = solve(size - 1, many, *flags, "--steps=4", "--restart", many / "restart.npz")
    np.testing.assert_allclose(again[0]["values"], one["values"], rtol=0, atol=1e-12)
    for name in figures.keys() - {"step_seconds"}:
        assert again[1][name] == pytest.approx(figures[name], abs=1e-12), name
    ours, theirs = (meshio.read(f / "solution-000004.vtu") for f in (many, tmp_path / "one"))
    np.testing.assert_array_equal(ours.points, theirs.points)
    np.testing.assert_allclose(ours.point_data["energy"], theirs.point_data["energy"], atol=1e-12)


def test_a_case_file_with_a_curved_wall_on_two_ranks(tmp_path):
    case = Path(__file__).parents[2] / "examples/cylinder/cylinder.toml"
    results = []
    for size in (1, 2):
        folder = tmp_path / str(size)
        run(size, "dg", "run", case, "--order=2", "--steps=11", "--no-compile", "--output", folder)
        history = np.loadtxt(folder / "history.csv", delimiter=",", skiprows=1)
        results.append((np.load(folder / "restart.npz")["values"], history))
    assert results[0][1][:, 0].tolist() == [0, 10, 11]
    for one, two in zip(*results, strict=True):
        np.testing.assert_allclose(two, one, rtol=0, atol=1e-12)


def test_curved_faces_between_ranks():
    on_ranks(3, programs.curved_mesh)


def test_periodic_sides_of_a_mesh_across_ranks():
    on_ranks(3, programs.shuffled_periodic_mesh)


def test_rotated_sides_and_an_inner_wall_across_ranks():
    on_ranks(3, programs.rotated_mesh_with_a_plate)


def test_a_blow_up_on_many_ranks_is_one_line_with_its_cause():
    flags = "dg run --case=vortex --order=2 --box=4 --steps=9999 --cfl=9 --no-compile".split()
    statuses, output = Job(2, command, *flags, CUDA_VISIBLE_DEVICES="").finish()
    assert statuses == [1, 1]
    assert output.count("the CFL number 9 is too large") == 1


def test_a_killed_rank_leaves_a_whole_restart(tmp_path):
    flags = "dg run --case=wave --order=1 --box=4 --no-compile --every=1 --output".split()
    job = Job(3, command, *flags, tmp_path, "--steps=1000000")
    while not (tmp_path / "solution-000003.vtu").exists() and job.ranks[1].is_alive():
        time.sleep(0.05)
    job.ranks[1].kill()
    statuses, output = job.finish(20)
    assert all(statuses)
    assert "rank 1 on" in output
    assert "Traceback" not in output
    assert not list(tmp_path.glob(".*.partial"))
    step = int(np.load(tmp_path / "restart.npz")["step"])
    resumed = run(1, *flags, tmp_path, f"--steps={step + 1}", "--restart", tmp_path / "restart.npz")
    assert f"{step + 1} steps" in resumed


def test_a_mistake_that_all_ranks_meet_is_one_line():
    flags = "dg run --case=wave --order=9 --box=4 --steps=1".split()
    statuses, output = Job(3, command, *flags, CUDA_VISIBLE_DEVICES="").finish()
    assert statuses == [1] * 3
    [line] = output.splitlines()
    assert line.endswith("the order must be from 1 to 5, got 9")


@pytest.mark.parametrize(
    ("size", "schedule"),
    [
        (2, Schedule()),
        (3, Schedule(chunks=2, recompute="all", recompute_steps=True)),
        (4, Schedule(recompute="grid", recompute_layers=1, cache=False)),
    ],
)
def test_graphcasts_golden_predictions_loss_and_gradients(size, schedule):
    on_ranks(size, programs.golden_graphcast, schedule)


@slow
def test_graphcast_compiled():
    on_ranks(2, programs.golden_graphcast, Schedule(), True)


def test_a_forecast_on_a_split_graph(tmp_path):
    output = run(3, "graphcast", *forecast_arguments(tmp_path / "out.nc"))
    assert output.count("split over 3 ranks") == output.count("Wrote") == 1
    assert deviation(xr.load_dataset(tmp_path / "out.nc", decode_timedelta=True)) < TOLERANCE


def test_an_ensemble_over_teams(tmp_path):
    one = xr.load_dataset(GOLDEN / "input.nc", decode_timedelta=True).drop_encoding()
    members = [one.assign(temperature=one.temperature + shift) for shift in range(4)]
    xr.concat(members, "batch", "minimal").to_netcdf(tmp_path / "in.nc")
    given = {"inputs": [tmp_path / "in.nc"], "steps": 2}
    run(4, "graphcast", *forecast_arguments(tmp_path / "out.nc", "--graph-ranks=2", **given))
    ours = xr.load_dataset(tmp_path / "out.nc", decode_timedelta=True)
    assert deviation(ours, forecast(tmp_path / "one.nc", **given)) < TOLERANCE


def test_ranks_share_starts_that_they_do_not_divide(tmp_path):
    starts = "--start", "2022-01-01T06", "--until", "2022-01-01T18", "--every", 6, "--level", 500
    output = run(2, "graphcast", *forecast_arguments(tmp_path / "out.nc", *starts, steps=2))
    assert "split over" not in output
    ours = xr.load_dataset(tmp_path / "out.nc", decode_timedelta=True)
    assert deviation(ours, forecast(tmp_path / "one.nc", *starts, steps=2)) < TOLERANCE


def write_settings(folder, **training):
    folder.mkdir(exist_ok=True)
    data = json.dumps(str(GOLDEN / "input.nc"))
    later = xr.load_dataset(GOLDEN / "input.nc", decode_timedelta=True).drop_encoding()
    later["datetime"] = later["datetime"] + np.timedelta64(1461, "D")
    later.to_netcdf(folder / "later.nc")
    settings = {"batch_size": 2, "accumulate": 2, "compile": False, "warmup_steps": 2} | training
    (folder / "run.toml").write_text(
        f'output = "run"\nmodel = {{mesh_level = 1, width = 8, depth = 2}}\ntask.levels = [500]\n'
        f"data.files = {data}\nvalidation = {{files = 'later.nc', every = 2}}\n[training]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    )
    return folder / "run.toml"


def train(size, folder, **training):
    run(size, "graphcast", "train", write_settings(folder, **training))
    return State.load(folder / "run/state.npz")


def test_training_splits_the_graph_the_batch_or_both_and_resumes_on_others(tmp_path):
    one = train(1, tmp_path / "one", steps=4)
    train(4, tmp_path / "many", steps=2)
    train(3, tmp_path / "many", steps=3)
    many = train(2, tmp_path / "many", steps=4)
    for ours, theirs in zip(many.log, one.log, strict=True):
        for key in ("loss", "gradient_norm", "validation_loss", "rmse"):
            assert key not in theirs or ours[key] == pytest.approx(theirs[key], rel=1e-4), key
    for name, weight in one.checkpoint.weights.items():
        np.testing.assert_allclose(many.checkpoint.weights[name], weight, atol=1e-5)


def test_bad_data_on_another_rank_loses_no_step(tmp_path):
    settings = write_settings(tmp_path, steps=9, accumulate=1)
    statuses, output = Job(2, programs.bad_fifth_read, "graphcast", "train", settings).finish()
    assert statuses == [1, 1]
    assert output.count("a frame has NaNs") == 1
    assert State.load(tmp_path / "run/state.npz").step == 3  # a validation took one read


def test_teams_that_do_not_divide_the_ranks_are_refused(tmp_path):
    arguments = forecast_arguments(tmp_path / "out.nc", "--graph-ranks=3")
    statuses, output = Job(2, command, "graphcast", *arguments).finish()
    assert statuses == [1, 1]
    assert "3 ranks for each graph do not divide the job's 2" in output


def test_a_team_without_a_forecast_waits(tmp_path):
    run(2, "graphcast", *forecast_arguments(tmp_path / "out.nc", "--graph-ranks=1"))
    ours = xr.load_dataset(tmp_path / "out.nc", decode_timedelta=True)
    assert deviation(ours, forecast(tmp_path / "one.nc")) < TOLERANCE
