"""Files as people have them give the frames of a clean one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.graphcast.weather import ERA5, GOLDEN, TASK, needs_era5

from meshfuse.graphcast import Data, Grid, InputError, Task
from meshfuse.graphcast.variables import PRECIPITATION, SOLAR, UPPER_AIR

pytestmark = pytest.mark.filterwarnings("error::meshfuse.graphcast.InputWarning")

CLEAN = Data(GOLDEN / "input.nc", TASK)
SHORT = {
    "2m_temperature": "t2m",
    "mean_sea_level_pressure": "msl",
    "10m_u_component_of_wind": "u10",
    "10m_v_component_of_wind": "v10",
    PRECIPITATION: "tp06",
    SOLAR: "tisr",
    "land_sea_mask": "lsm",
    "geopotential_at_surface": "z",
    **dict(zip(UPPER_AIR, "tzuvwq", strict=True)),
}


def assert_clean(data, tolerance=0.0):
    assert data.domain.grid.matches(CLEAN.domain.grid)
    assert data.first_start() == CLEAN.first_start()
    for time in CLEAN.times():
        ours, clean = (d.frame(time) | dict(d.domain.statics) for d in (data, CLEAN))
        assert ours.keys() == clean.keys()
        for name, values in clean.items():
            bound = tolerance * (values.max() - values.min()).item()
            torch.testing.assert_close(ours[name], values, rtol=0, atol=bound, msg=name)


def dated(data):
    data = data.squeeze("batch")
    return data.assign_coords(time=data["datetime"].values).drop_vars("datetime")


def from_the_dateline(data):
    return data.assign_coords(lon=(data["lon"] + 180) % 360 - 180).sortby("lon")


def separate(data):
    """Surface and levels, as the Climate Data Store delivers them."""
    data = from_the_dateline(dated(data)).isel(lat=slice(None, None, -1), level=[2, 1, 0])
    data = data.assign_coords(number=0, expver=("time", ["0001"] * data.sizes["time"]))
    surface = data.drop_dims("level").broadcast_like(data["2m_temperature"])
    parts = surface, data[list(UPPER_AIR)].rename(level="pressure_level")
    axes = {"lat": "latitude", "lon": "longitude", "time": "valid_time"}
    return [part.rename({name: SHORT[name] for name in part} | axes) for part in parts]


def with_units(data, name, scale, offset, units):
    converted = data[name].astype(np.float64) * scale + offset
    return data.assign({name: converted.assign_attrs(units=units)})


VARIANTS = {
    "north to south": lambda d: d.isel(lat=slice(None, None, -1)),
    "from -180": from_the_dateline,
    "with 360 again": lambda d: d.isel(lon=[*range(36), 0]).assign_coords(lon=range(0, 361, 10)),
    "rounded coordinates": lambda d: d.assign_coords(lon=d["lon"] - 1e-5, lat=d["lat"] + 1e-5),
    "any order of axes": lambda d: d.transpose("lon", "level", "batch", "lat", "time"),
    "no batch": lambda d: d.squeeze("batch"),
    "absolute times": dated,
    "datetime as a variable": lambda d: d.reset_coords("datetime"),
    "times in reverse": lambda d: dated(d).isel(time=slice(None, None, -1)),
    "a start and steps": lambda d: (
        d.rename(time="step").drop_vars("datetime").assign_coords(time=d["datetime"].values[0, 0])
    ),
    "Pa": lambda d: d.assign_coords(level=d["level"] * 100.0),
    "more levels, unordered": lambda d: d.reindex(level=[850, 10, 250, 1000, 500]),
    "isobaricInhPa": lambda d: d.rename(level="isobaricInhPa"),
    "standard names": lambda d: d.assign_coords(
        lat=d["lat"].assign_attrs(standard_name="latitude")
    ).rename(lat="y"),
    "an axis of one": lambda d: d.expand_dims(height=[2]),
    "another name for time": lambda d: dated(d).rename(time="time1"),
    "two releases": lambda d: xr.concat(
        [dated(d).where(dated(d)["time.hour"] == 6), dated(d).where(dated(d)["time.hour"] != 6)],
        pd.Index([1, 5], name="expver"),
    ),
    "separate": separate,
    "a file for each time": lambda d: [dated(d).isel(time=at) for at in range(5)],
    "a file for each level": lambda d: [d.isel(level=at) for at in range(3)],
}


def written(datasets, folder, **options):
    datasets = [datasets] if isinstance(datasets, xr.Dataset) else datasets
    paths = [folder / f"part {at}" for at in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.to_netcdf(path, **options)
    return paths


@pytest.mark.parametrize("variant", VARIANTS)
def test_netcdf(variant, golden, tmp_path):
    assert_clean(Data(written(VARIANTS[variant](golden), tmp_path), TASK))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr(version, golden, tmp_path):
    from_the_dateline(dated(golden)).to_zarr(tmp_path / "store", zarr_format=version)
    assert_clean(Data(tmp_path / "store", TASK))


@pytest.mark.filterwarnings("ignore:saving variable")
def test_packed_integers_in_the_classic_format(golden, tmp_path):
    parts = [part.drop_vars("expver") for part in separate(golden)]
    for values in (values for part in parts for values in part.values()):
        low, high = float(values.min()), float(values.max())
        scaling = {"scale_factor": (high - low) / 65000, "add_offset": (high + low) / 2}
        values.encoding = {"dtype": "int16", "_FillValue": -32767, **scaling}
    assert_clean(Data(written(parts, tmp_path, format="NETCDF3_64BIT"), TASK), 2e-5)


def test_other_units(golden):
    data = with_units(golden, "2m_temperature", 1, -273.15, "degC")
    data = with_units(data, "mean_sea_level_pressure", 0.01, 0, "hPa")
    data = with_units(data, PRECIPITATION, 1000, 0, "kg m**-2")
    data = with_units(data, "geopotential", 1 / 9.80665, 0, "gpm").rename(geopotential="gh")
    assert_clean(Data(data, TASK), 1e-5)


def write_grib(path, data):
    """One file with everything. Totals are steps of forecasts, which do not say their windows."""
    eccodes = pytest.importorskip("eccodes")
    data = dated(data).isel(lat=slice(None, None, -1))
    grid = {"Ni": 36, "Nj": 19, "iDirectionIncrementInDegrees": 10}
    grid |= {"jDirectionIncrementInDegrees": 10, "latitudeOfFirstGridPointInDegrees": 90}
    grid |= {"latitudeOfLastGridPointInDegrees": -90, "longitudeOfLastGridPointInDegrees": 350}
    names = {"tp06": "tp", "t2m": "2t", "u10": "10u", "v10": "10v"}
    with path.open("wb") as file:
        for name, values in data.items():
            for time in map(pd.Timestamp, data["time"].values):
                lead = (time.hour - 7) % 12 + 1 if name in (PRECIPITATION, SOLAR) else 0
                base = time - pd.Timedelta(hours=lead)
                for level in data["level"].values if name in UPPER_AIR else [0]:
                    message = eccodes.codes_grib_new_from_samples(
                        f"regular_ll_{'pl' if level else 'sfc'}_grib1"
                    )
                    keys = {"shortName": names.get(SHORT[name], SHORT[name]), "level": int(level)}
                    keys |= {"dataDate": int(f"{base:%Y%m%d}"), "dataTime": base.hour * 100}
                    for key, value in (grid | keys | {"step": lead, "bitsPerValue": 24}).items():
                        eccodes.codes_set(message, key, value)
                    at = {"time": time, "level": level}
                    field = values.sel({dim: at[dim] for dim in at if dim in values.dims})
                    eccodes.codes_set_values(message, field.values.astype(np.float64).ravel())
                    eccodes.codes_write(message, file)
                    eccodes.codes_release(message)


def test_grib(golden, tmp_path):
    write_grib(tmp_path / "all.grib", golden)
    assert_clean(Data(tmp_path / "all.grib", TASK, precipitation_window=6), 1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["all.grib"]
    (tmp_path / "cut.grib").write_bytes((tmp_path / "all.grib").read_bytes()[:-500])
    with pytest.raises(InputError, match=r"cannot read .*cut\.grib"):
        Data(tmp_path / "cut.grib", TASK)


@needs_era5
def test_real_grib_and_netcdf_agree():
    names = ("geopotential", "temperature")
    task = Task(inputs=names, targets=names, levels=(500, 850), step_hours=12)
    grib, netcdf = (Data(next(ERA5.glob(pattern)), task) for pattern in ("*.grib", "*.nc"))
    assert (grib.members, netcdf.members) == (10, 1)
    torch.testing.assert_close(grib.history()[0], netcdf.history()[0])
    temperature = grib.frame("2017-01-01", member=3)["temperature"][0].mean(-1)
    assert temperature[1, 30] > temperature[1, 0] > temperature[1, -1] > temperature[0, -1]


def test_hourly_precipitation_is_added_up(golden):
    data = dated(golden)
    hours = pd.date_range(end=data["time"].values[-1], periods=30, freq="h")
    shares = xr.DataArray(np.tile([0.1, 0.3, 0, 0.2, 0.25, 0.15], 5), {"time": hours})
    hourly = data[PRECIPITATION].sel(time=hours, method="bfill").assign_coords(time=hours) * shares
    assert_clean(Data([data.drop_vars(PRECIPITATION), hourly.to_dataset(name="tp")], TASK), 1e-6)


def test_regridding_is_bilinear_and_periodic():
    lat, lon = np.linspace(89, -89, 46), np.arange(-178, 180, 4)
    source = xr.Dataset(
        {"f": (("time", "lat", "lon"), np.random.default_rng(0).random((1, 46, 90)))},
        {"time": pd.to_datetime(["2020-01-01"]), "lat": lat, "lon": lon},
    )
    task = Task(inputs=["f"], targets=["f"], history=1)
    ours = Data(source, task, resolution=10).history()[0][0]["f"][0]
    around = xr.concat([source.assign_coords(lon=lon + turn) for turn in (0, 360)], "lon")
    grid = Grid.regular(10)
    expected = around["f"].interp(lat=grid.lat.clip(-89, 89), lon=grid.lon)
    np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_a_finer_grid_that_holds_the_points_gives_them_back(golden):
    finer = golden.reindex(lat=np.arange(-90, 91, 5.0), lon=np.arange(0, 360, 5.0))  # NaN between
    assert_clean(Data(finer, TASK, resolution=10))


@pytest.mark.parametrize("parts", [[0, [1, 2]], [2, 1, 0]], ids=str)
def test_an_ensemble_in_parts_keeps_each_member(parts, golden):
    data = dated(golden)
    changing = data[[name for name in data if "time" in data[name].dims]]
    ensemble = changing + xr.DataArray([0, 1, 2], {"number": [0, 1, 2]})
    statics = data.drop_dims("time").assign_coords(number=0)
    ours = Data([statics, *(ensemble.sel(number=part) for part in parts)], TASK)
    means = [ours.history(member=m)[0][0]["2m_temperature"].mean() for m in range(ours.members)]
    assert np.diff(means) == pytest.approx([1, 1], abs=1e-3)
    lacking = Data([statics, ensemble.drop_vars("temperature"), ensemble.sel(number=0)], TASK)
    with pytest.raises(InputError, match="no temperature of member 1"):
        lacking.history("2022-01-01T06", member=1)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
def test_a_classic_file_that_is_cut_short_is_refused(kind, golden, tmp_path):
    [path] = written(dated(golden), tmp_path, format=kind, engine="netcdf4")
    assert_clean(whole := Data(path, TASK))
    whole.close()
    path.write_bytes(path.read_bytes()[: -5000 if kind.endswith("DATA") else -8])
    with pytest.raises(InputError, match="cut short"):
        Data(path, TASK)


def forecasts_of_rain(day, rate):
    """A day's hours as cfgrib gives ERA5's: twelve steps from each start, padded with NaN."""
    starts = pd.date_range(pd.Timestamp(day) - pd.Timedelta(hours=6), periods=3, freq="12h")
    steps = pd.to_timedelta(range(1, 13), "h")
    rain = xr.DataArray(rate * np.ones((3, 12)), {"time": starts, "step": steps})
    rain = rain.where((rain["time"] + rain["step"]).dt.floor("D") == np.datetime64(day))
    return rain.expand_dims(lat=[-90, 0, 90], lon=[0, 90, 180, 270]).to_dataset(name="tp")


RAIN = Task(inputs=[PRECIPITATION], targets=[PRECIPITATION])


def test_the_padding_of_forecast_steps_is_no_data():
    data = Data([forecasts_of_rain("2020-01-01", 1), forecasts_of_rain("2020-01-02", 2)], RAIN)
    assert data.times()[[0, -1]].strftime("%d %H").tolist() == ["01 05", "02 23"]
    assert data.frame("2020-01-02T01")[PRECIPITATION].unique() == 4 * 1 + 2 * 2


def test_a_running_total_is_refused():
    with pytest.raises(InputError, match="running total"):
        Data(forecasts_of_rain("2020-01-01", np.arange(1, 13)), RAIN).frame("2020-01-01T09")


def test_static_fields_of_a_store_that_starts_empty_or_of_several_files(golden):
    data = dated(golden).rename(land_sea_mask="soil")
    task = replace(TASK, inputs=["soil", "geopotential_at_surface", "temperature"])
    late = data["geopotential_at_surface"].where(data["time"] > data["time"][0])
    files = [data.assign(geopotential_at_surface=late), data]
    statics = Data(files, task).domain.statics
    torch.testing.assert_close(statics["soil"], CLEAN.domain.statics["land_sea_mask"])
    assert statics["geopotential_at_surface"].isfinite().all()


@pytest.mark.parametrize("time", ["soon", None, 6, np.datetime64("NaT")], ids=str)
def test_a_bad_time_is_named(time):
    with pytest.raises(InputError, match="no date"):
        CLEAN.frame(time)


def with_hole(data, name, value=np.nan):
    data[name][0, 1, ..., 3, 4] = value
    return data


def spaced(data, hours):
    return dated(data).assign_coords(time=pd.date_range("2022-01-01", periods=5, freq=f"{hours}h"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda d: d.drop_vars("vertical_velocity"), r"lacks vertical_velocity \(or w on"),
        (lambda d: d.drop_vars("geopotential_at_surface"), "lacks geopotential_at_surface"),
        (lambda d: d.drop_sel(level=500), "lacks the levels 500 hPa; it has 250, 850"),
        (lambda d: with_hole(d, "temperature"), "temperature has 3 NaN.* 06:00:00, 250, 500, 850"),
        (lambda d: with_hole(d, "2m_temperature", 9.97e36), "2m_temperature has 1 NaN"),
        (lambda d: spaced(d, 12), "time step is 12 h, and the model's 6 h$"),
        (lambda d: spaced(d, 3), "time step is 3 h, and the model's 6 h; give a start"),
        (lambda d: spaced(d, 6).isel(time=[0, 0, 1]), "repeated"),
        (lambda d: d.isel(time=[0]), "needs 2 frames"),
        (lambda d: d.drop_vars("datetime"), "has no dates"),
        (lambda d: d.expand_dims(quantile=[1, 5]), "'quantile' of 2"),
        (lambda d: d.assign(temperature=d["temperature"].mean("lon")), "lacks a latitude or a"),
        (lambda d: d.isel(time=slice(0)), "is empty"),
        (lambda d: d.sel(lat=slice(30, 70)), "does not cover the globe"),
        (lambda d: d.sel(lon=slice(0, 90)), "does not cover the globe"),
        (
            lambda d: [d.drop_dims("level"), d[list(UPPER_AIR)].thin(lat=2, lon=2)],
            "different grids",
        ),
    ],
)
def test_bad_data_is_named(change, named, golden):
    with pytest.raises(InputError, match=named):
        Data(change(golden), TASK).history()


def test_a_start_picks_frames_from_finer_times(golden):
    history, _ = Data(spaced(golden, 3), TASK).history("2022-01-01T10:00+01:00")
    expected = golden["2m_temperature"][0, [1, 3]]
    np.testing.assert_array_equal([frame["2m_temperature"][0, 0] for frame in history], expected)


def test_a_coarser_grid_is_not_refined(golden):
    with pytest.raises(InputError, match="coarser than 5°"):
        Data(golden, TASK, resolution=5)


def test_a_target_is_needed_only_as_truth(golden):
    task = replace(TASK, inputs=[name for name in TASK.inputs if name != PRECIPITATION])
    data = Data(golden.drop_vars(PRECIPITATION), task)
    _, time = data.history()
    with pytest.raises(InputError, match=f"lacks {PRECIPITATION}"):
        data.frame(time)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "not netCDF, Zarr or GRIB"),
        (b"PK\x03\x04", "cannot unpack"),
        ((GOLDEN / "input.nc").read_bytes()[:20000], "cannot read"),
    ],
    ids=["empty", "zip", "truncated"],
)
def test_a_bad_file_is_named(content, named, tmp_path):
    (tmp_path / "in.nc").write_bytes(content)
    with pytest.raises(InputError, match=named):
        Data(tmp_path / "in.nc", TASK)
