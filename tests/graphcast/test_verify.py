"""Scores, against their definitions in xarray; and the whole job as the docs give it."""

import json
import re
import shlex
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.graphcast.series import climatology_of, refusal, series, served, verify
from support.graphcast.weather import GOLDEN, command, forecast
from support.pages import blocks

from meshfuse.graphcast import Data
from meshfuse.graphcast.verification import reuse
from meshfuse.graphcast.verification.run import Verification

NAMES = ["2m_temperature", "geopotential"]
TRUTH = series(6)
NORMALS = climatology_of(TRUTH, [1, 2])[NAMES]
CHOSEN = ("--variable", "t2m", "--variable", "z", "--level", 500, 850)
STARTS = ("--start", "2022-01-01T06", "--until", "2022-01-01T18", "--every", 6)


def defined(ours, truth=TRUTH):
    """The scores of a forecast in the layout weatherbench, by score and key."""
    ours = ours.rename(latitude="lat", longitude="lon", time="start").astype(float)
    valid, over = ours["valid_time"], [dim for dim in ("start", "realization") if dim in ours.dims]
    truth = truth[NAMES].sel(level=ours["level"]).astype(float)
    normal = NORMALS.sel(dayofyear=valid.dt.dayofyear, hour=valid.dt.hour)
    lat = np.deg2rad(ours["lat"].astype(float))
    areas = np.sin((lat + np.pi / 36).clip(max=np.pi / 2))
    areas -= np.sin((lat - np.pi / 36).clip(min=-np.pi / 2))

    def mean(fields):
        return fields.weighted(areas).mean(["lat", "lon"])

    scores, true = {}, truth.sel(time=valid, drop=True).drop_vars("time") - normal
    persisted = truth.sel(time=ours["start"]).drop_vars("time")
    for prefix, fields in {"": ours - normal, "persistence_": persisted - normal}.items():
        dims = [dim for dim in over if dim in fields.dims]
        scores[prefix + "rmse"] = np.sqrt(mean((fields - true) ** 2).mean(dims))
        scores[prefix + "bias"] = mean(fields - true).mean(dims)
        correlations = mean(fields * true) / np.sqrt(mean(fields**2) * mean(true**2))
        scores[prefix + "acc"] = correlations.mean(dims)
    return {
        name: {NAMES[0]: s[NAMES[0]].values}
        | {f"geopotential@{p}": s["geopotential"].sel(level=p).values for p in (500, 850)}
        for name, s in scores.items()
    }


def assert_scores(report, expected):
    for name, by_key in expected.items():
        assert report[name].keys() == by_key.keys()
        for key, values in by_key.items():
            np.testing.assert_allclose(report[name][key], values, rtol=1e-6, atol=1e-9)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    TRUTH.to_netcdf(folder / "truth.nc")
    NORMALS.to_netcdf(folder / "normals.nc")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHFUSE_CACHE", str(folder / "cache"))
        given = {"inputs": [folder / "truth.nc"], "steps": 2}
        forecast(folder / "out.nc", *STARTS, *CHOSEN, "--layout", "weatherbench", **given)
    return folder


@pytest.mark.parametrize("members", [1, 2])
def test_every_layout_has_the_defined_scores(members, files, tmp_path):
    shifted = [TRUTH.assign(geopotential=TRUTH["geopotential"] + 9 * n) for n in range(members)]
    xr.concat(shifted, "number", NAMES[1:]).to_netcdf(tmp_path / "in.nc")
    given, expected = {"inputs": [tmp_path / "in.nc"], "steps": 2}, None
    against = "--truth", files / "truth.nc", "--climatology", files / "normals.nc"
    for layout, name in {"weatherbench": "w.zarr", "cf": "c.nc", "graphcast": "g.nc"}.items():
        ours = forecast(tmp_path / name, *STARTS, *CHOSEN, "--layout", layout, **given)
        report, printed = verify(tmp_path, "--forecast", tmp_path / name, *against)
        assert_scores(report, expected := expected or defined(ours))
        assert (report["version"], report["lead_hours"]) == (1, [6, 12])
        assert report["count"]["geopotential@500"] == [3 * members] * 2
        assert re.search(r"geopotential@500 \(m2 s-2\) +6 h +12 h\n  RMSE +\d", printed)
        assert "Warning" not in printed


def test_the_truth_and_the_climatology_are_read_by_what_they_say(files, tmp_path):
    def as_delivered(data):
        data = data[NAMES].isel(lat=slice(None, None, -1)).roll(lon=5, roll_coords=True)
        height = (data["geopotential"].astype(float) / 9.80665).assign_attrs(units="m")
        return xr.Dataset({"t2m": data["2m_temperature"], "gh": height}).transpose("lon", ...)

    as_delivered(TRUTH.isel(time=slice(3))).to_netcdf(tmp_path / "a.nc")
    as_delivered(TRUTH.isel(time=slice(3, None))).to_netcdf(tmp_path / "b.nc")
    as_delivered(NORMALS).to_netcdf(tmp_path / "c.nc")
    against = "--truth", tmp_path / "a.nc", tmp_path / "b.nc", "--climatology", tmp_path / "c.nc"
    report, _ = verify(tmp_path, "--forecast", files / "out.nc", *against)
    expected = defined(xr.load_dataset(files / "out.nc", decode_timedelta=True))
    for name in ("rmse", "acc"):
        key = "geopotential@850"
        np.testing.assert_allclose(report[name][key], expected[name][key], rtol=1e-4)


def test_files_that_a_shell_lists_belong_to_the_option_before_them(files, tmp_path):
    whole = xr.load_dataset(files / "out.nc", decode_timedelta=True)
    paths = [tmp_path / f"{start}.nc" for start in range(3)]
    for start, path in enumerate(paths):
        whole.isel(time=[start]).to_netcdf(path)
    against = f"--truth={files / 'truth.nc'}", "--climatology", files / "normals.nc"
    assert_scores(verify(tmp_path, "--forecast", *paths, *against)[0], defined(whole))
    assert "unexpected extra" in refusal("verify", "--forecast", paths[0], *against, paths[1])


def test_what_the_truth_lacks_is_told_and_counted(files, tmp_path):
    truth = TRUTH[["geopotential"]].sel(level=[500]).where(TRUTH["time"] <= TRUTH["time"][3])
    truth.isel(time=slice(2, None)).to_netcdf(tmp_path / "short.nc")
    report, printed = verify(
        tmp_path, "--forecast", files / "out.nc", "--truth", tmp_path / "short.nc"
    )
    assert "the truth lacks them: 2m_temperature, geopotential@850" in printed
    assert "lacks the valid times 2022-01-02 00:00:00" in printed
    assert report["count"] == {"geopotential@500": [2, 1]}
    assert report["persistence_rmse"] == {"geopotential@500": [None, None]}  # of other cases
    assert "acc" not in report


def holed(data):
    return data.where((data["lat"] != 0) | (data["lon"] != 0))


@pytest.mark.parametrize(
    ("option", "data", "named"),
    [
        ("--truth", TRUTH[["temperature"]], "has no variable and level of the forecast"),
        ("--truth", series(3, "2020-01-01"), "which are all"),
        ("--truth", TRUTH.thin(lat=2, lon=2), "give --resolution"),
        ("--truth", TRUTH.expand_dims(number=[4, 5]), "give a truth of one member"),
        ("--truth", holed(TRUTH), "has 1 NaN"),
        ("--forecast", TRUTH, "has no lead times"),
        ("--climatology", TRUTH, "is a series, and no climatology"),
        ("--climatology", NORMALS.isel(dayofyear=[0]), "lacks dayofyear 2"),
        ("--climatology", NORMALS.sel(level=[500]), "lacks the levels 850"),
        ("--climatology", NORMALS.thin(lat=2, lon=2), "on different grids"),
        ("--climatology", holed(NORMALS), "has 1 NaN"),
        ("--climatology", TRUTH[["land_sea_mask"]], "lacks 2m_temperature, geopotential"),
    ],
)
def test_an_unusable_file_is_named(option, data, named, files, tmp_path):
    data.to_netcdf(tmp_path / "bad.nc")
    given = {"--forecast": files / "out.nc", "--truth": files / "truth.nc"}
    given |= {option: tmp_path / "bad.nc", "--json": tmp_path / "scores.json"}
    printed = refusal("verify", *(part for pair in given.items() for part in pair))
    assert named in printed
    assert "bad.nc" in printed
    assert not (tmp_path / "scores.json").exists()


def test_grids_are_interpolated_on_request(files, tmp_path):
    TRUTH.thin(lat=2, lon=2).to_netcdf(tmp_path / "coarse.nc")
    given = (
        "--forecast",
        files / "out.nc",
        "--resolution",
        20,
        "--climatology",
        files / "normals.nc",
    )
    coarse, _ = verify(tmp_path, *given, "--truth", tmp_path / "coarse.nc")
    assert coarse["acc"] == verify(tmp_path, *given, "--truth", files / "truth.nc")[0]["acc"]


def test_a_coarser_climatology_is_not_interpolated(files, tmp_path):
    NORMALS.thin(lat=2, lon=2).to_netcdf(tmp_path / "coarse.nc")
    given = "--forecast", files / "out.nc", "--truth", files / "truth.nc", "--resolution", 10
    assert "different grids" in refusal("verify", *given, "--climatology", tmp_path / "coarse.nc")


def test_only_scores_of_the_same_files_are_replaced(files, tmp_path):
    given = "verify", "--forecast", files / "out.nc", "--truth", files / "truth.nc"
    assert [command(*given, "--json", tmp_path / "s.json").exit_code for _ in range(2)] == [0, 0]
    other_truth = *given, GOLDEN / "input.nc"
    assert "no scores of the same" in refusal(*other_truth, "--json", tmp_path / "s.json")
    assert "it is the input" in refusal(*given, "--json", files / "truth.nc", "--overwrite")
    (tmp_path / "mine.png").write_text("a drawing")
    assert "no earlier plot" in refusal(*given, "--plot", tmp_path / "mine.png")


def test_memory_does_not_grow_with_the_starts(tmp_path):
    grid = {"lat": np.linspace(-90, 90, 181), "lon": np.arange(360.0)}
    field = xr.DataArray(np.ones((181, 360), np.float32), grid, name="t2m")

    def peak(count):
        times, paths = pd.date_range("2022-01-01", periods=count + 1, freq="6h"), []
        lead = {"step": [np.timedelta64(6, "h").astype("m8[ns]")]}
        for axes in ({"time": times[:-1], **lead}, {"time": times}):
            paths.append(tmp_path / f"{count}-{len(axes)}.nc")
            field.expand_dims(axes).to_netcdf(paths[-1])
        tracemalloc.start()
        try:
            report = Verification(paths[:1], paths[1:]).run()
            assert report["count"] == {"2m_temperature": [count]}
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < peak(4) + 3 * field.nbytes


@pytest.mark.parametrize(("limit", "reads"), [(1 << 20, 5), (0, 9)])
def test_starts_that_overlap_share_the_truth_that_fits(limit, reads, files, monkeypatch):
    times, frame = [], Data.frame
    monkeypatch.setattr(Data, "frame", lambda *given: times.append(given[1]) or frame(*given))
    monkeypatch.setattr(reuse, "_KEPT_BYTES", limit)
    Verification([files / "out.nc"], [files / "truth.nc"]).run()
    assert (len(set(times)), len(times)) == (5, reads * len(NAMES))


def test_the_whole_job_as_the_docs_give_it(monkeypatch, tmp_path):
    """With the small model for the download, a server on loopback for the bucket, and less work."""
    monkeypatch.chdir(tmp_path)
    download, *lines = blocks("docs/graphcast.md", "sh")[0].replace("\\\n", "").splitlines()
    assert download.startswith("gcloud storage cp")
    (tmp_path / "GraphCast_small - golden.npz").symlink_to(GOLDEN / "checkpoint.npz")
    (tmp_path / "stats").symlink_to(GOLDEN)
    january = series(4 * 31 + 3, "2019-12-31T18")
    january.to_zarr("era5.zarr", zarr_format=2)
    with served(tmp_path) as url:
        for line in lines:
            line = re.sub(r"gs://\S+", f"{url}/era5.zarr", line).replace("--steps 40", "--steps 2")
            line = line.replace("--resolution 1 ", "--resolution 10 ").replace(
                "--every 24", "--every 240"
            )
            words = [str(next(tmp_path.glob(w))) if "*" in w else w for w in shlex.split(line)]
            result = command(*words[2:], *["--no-compile"] * (words[2] == "forecast"))
            assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "scores.json").read_text())
    assert report["count"]["temperature@850"] == [4, 4]
    assert all(error > 0 for error in report["rmse"]["geopotential@500"])
    assert (tmp_path / "scores.png").read_bytes().startswith(b"\x89PNG")
