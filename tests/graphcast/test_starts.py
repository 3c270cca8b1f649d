"""Many starts in one run, and going on with a run that was stopped."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.distributed.ranks import Job
from support.graphcast.series import die_after_two_starts, refusal, series
from support.graphcast.weather import TASK, command, forecast, forecast_arguments

from meshfuse.graphcast import Data, GraphCast, feeding
from meshfuse.graphcast.running import Runtime
from meshfuse.graphcast.splitting import count_forecast_ranks
from meshfuse.graphcast.starts import list_starts
from meshfuse.outputs import locked

RANGE = ("--start", "2022-01-01T06", "--until", "2022-01-01T18", "--every", 6, "--variable", "t")


@pytest.fixture
def rollouts(monkeypatch):
    """The hour of each start that is forecast."""
    hours, rollout = [], GraphCast.rollout

    def watched(model, history, time, *rest):
        hours.append(time.hour)
        return rollout(model, history, time, *rest)

    monkeypatch.setattr(GraphCast, "rollout", watched)
    return hours


def test_a_range_ends_at_or_before_its_last_time():
    days = [pd.Timestamp(f"2022-01-0{day}") for day in (1, 2, 3)]
    assert list_starts(["2022-01-01"], "2022-01-03", 24) == days
    assert list_starts(["2022-01-01T01:00+01:00"], "2022-01-03T23", 24) == days
    assert list_starts(["2022-01-01"], "2022-01-01", 10**12) == days[:1]


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (RANGE[:4], "both --until and --every"),
        (RANGE[2:], "needs one --start"),
        ((*RANGE, "--start", "2022-01-01T12"), "needs one --start"),
        (("--start", "2022-01-02", *RANGE[2:]), "is before --start"),
        ((*RANGE[:2], "--until", "2100-01-01", "--every", 1), "past 100,000"),
        ((*RANGE[:2], "--until", "2022-01-03", "--every", 12), "at 2022-01-02 06:00"),
    ],
)
def test_a_bad_range_is_refused_before_any_computing(extra, named, rollouts, tmp_path):
    assert named in refusal(*forecast_arguments(tmp_path / "out.nc", *extra))
    assert (rollouts, list(tmp_path.iterdir())) == ([], [])


def test_all_starts_run_one_compiled_graph(monkeypatch, tmp_path):
    graphs = []

    def counted(_runtime, module):
        module.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        return module

    alone = forecast(tmp_path / "one.nc", "--start", "2022-01-01T18", "--variable", "t", steps=2)
    torch._dynamo.reset()
    monkeypatch.setattr(Runtime, "compiled", counted)
    ours = forecast(tmp_path / "all.nc", *RANGE, steps=2)
    assert len(graphs) == 1
    xr.testing.assert_equal(ours.isel(batch=[2]).drop_vars("member"), alone)


@pytest.mark.parametrize(
    ("ranks", "forecasts", "each"), [(4, 31, 1), (4, 4, 1), (4, 3, 2), (4, 1, 4), (6, 4, 2)]
)
def test_ranks_split_a_graph_only_for_want_of_starts(ranks, forecasts, each):
    assert count_forecast_ranks(ranks, forecasts, None) == each


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_a_killed_run_goes_on_to_the_same_bits(name, rollouts, tmp_path):
    arguments = forecast_arguments(tmp_path / name, *RANGE, "--plot", tmp_path / "map.png", steps=2)
    statuses, output = Job(1, die_after_two_starts, arguments).finish()
    assert statuses == [-signal.SIGKILL], output
    assert [path.name for path in tmp_path.iterdir()] == [f".{name}.partial"]
    assert "Resuming: 2 of 3" in command(*arguments).output
    assert rollouts == [18]
    assert {path.name for path in tmp_path.iterdir()} == {name, "map.png"}
    whole = forecast(tmp_path / f"whole-{name}", *RANGE, steps=2)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / name, decode_timedelta=True), whole)


@pytest.fixture
def stopped(monkeypatch, tmp_path):
    """The arguments of a run that has met a NaN in its last start, which is since mended."""
    monkeypatch.setattr(feeding, "_CHECKED_BYTES", 0)
    broken = series(4)
    broken["temperature"][3, 0, 0, 0] = np.nan
    broken.to_netcdf(tmp_path / "in.nc")

    def arguments(*extra, steps=1):
        given = {"inputs": [tmp_path / "in.nc"], "steps": steps}
        return forecast_arguments(tmp_path / "out.nc", *RANGE, *extra, **given)

    output = refusal(*arguments())
    assert "1 NaN" in output
    assert "2 finished forecasts are kept" in output
    (tmp_path / "in.nc").unlink()
    series(4).to_netcdf(tmp_path / "in.nc")
    return arguments


def test_a_large_frame_has_one_checksum_whoever_reads_it(monkeypatch):
    monkeypatch.setattr(feeding, "_CHECKSUM_POINTS", 1000)
    feed = feeding.Feed(Data(series(3), TASK), 1)
    first, second = feeding.list_entries(feed.data, list_starts(RANGE[1:2], "2022-01-01T12", 6))
    with ThreadPoolExecutor(1) as files:
        feed.history(files, first)
    assert feed.checksum(first) == feed.checksum(first) != feed.checksum(second)


def test_a_start_whose_input_has_changed_is_forecast_again(stopped, rollouts, tmp_path):
    changed = series(4)
    changed["geopotential"][0, 2] += 1  # which only the first start reads
    changed.to_netcdf(tmp_path / "in.nc")
    assert "Resuming: 1 of 3" in command(*stopped()).output
    assert rollouts == [6, 18]


def test_another_run_leaves_the_finished_starts_alone(stopped, rollouts, tmp_path):
    assert "differs in the steps, the dtype" in refusal(*stopped("--dtype", "bfloat16", steps=2))
    with locked(tmp_path / ".out.nc.partial"):
        assert "another run is writing" in refusal(*stopped())
    assert rollouts == []
    assert command(*stopped("--overwrite", steps=2)).exit_code == 0
    assert rollouts == [6, 12, 18]


def test_a_nan_in_a_small_input_is_found_before_any_computing(rollouts, tmp_path):
    series(4).where(lambda data: data["time"].dt.hour < 18).to_netcdf(tmp_path / "in.nc")
    arguments = forecast_arguments(tmp_path / "out.nc", *RANGE, inputs=[tmp_path / "in.nc"])
    assert "NaN" in refusal(*arguments)
    assert rollouts == []
