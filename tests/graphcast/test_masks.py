"""NaN that is no damage: a fixed mask, and the padding of a store."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.graphcast.runs import FROM_SCRATCH, train, write_settings
from support.graphcast.series import refusal, series, verify
from support.graphcast.weather import forecast, forecast_arguments

from meshfuse.graphcast import Architecture, Checkpoint, Data, GraphCast, Statistics, Task
from meshfuse.graphcast.data.padding import without_padding

NAMES = ["2m_temperature", "sst"]
LAND = xr.DataArray(np.random.default_rng(0).random((19, 36)) < 0.3, dims=("lat", "lon"))


def ocean(count=6):
    air = series(count)[["2m_temperature"]]
    sea = (air["2m_temperature"] + 1).where(~LAND)
    return air.assign(sst=sea.assign_attrs(units="K", standard_name="sea_surface_temperature"))


def settings(path, **others):
    return {"task.inputs": NAMES, "task.targets": NAMES, "data.files": str(path), **others}


def test_a_masked_field_is_trained_on_forecast_and_scored(tmp_path):
    ocean(9).to_netcdf(data := tmp_path / "in.nc")
    ocean(9).isel(time=slice(5, None)).to_netcdf(copy := tmp_path / "late.nc")
    extra = settings(data, **{"validation.files": str(copy)})
    log = train(tmp_path, FROM_SCRATCH, extra, steps=2, rollout=2)
    assert 0 < log[-1]["rmse"]["sst"] < 10
    assert log[-1]["gradient_norm"] > 0
    mean = Statistics.load(tmp_path / "run/stats").mean["sst"]
    assert mean.item() == pytest.approx(ocean(9)["sst"][1:4].mean().item(), abs=0.05)

    model = (tmp_path / "run/checkpoint.npz", tmp_path / "run/stats")
    ours = forecast(tmp_path / "out.nc", inputs=[data, copy], model=model)
    assert (ours["sst"].isnull() == LAND).all()
    assert ours["2m_temperature"].notnull().all()
    assert (ours["sst"].units, ours["sst"].standard_name) == ("K", "sea_surface_temperature")
    scores, _ = verify(tmp_path, "--forecast", tmp_path / "out.nc", "--truth", data)
    assert all(0 < error < 10 for error in scores["rmse"]["sst"])

    ocean().fillna(280).to_netcdf(filled := tmp_path / "filled.nc")
    arguments = forecast_arguments(tmp_path / "other.nc", inputs=[filled], model=model)
    assert "trained with a mask on sst" in refusal(*arguments)


@pytest.mark.parametrize("predict", ["increment", "state"])
def test_the_loss_is_the_mean_over_the_sea_by_area(predict):
    task = Task(inputs=NAMES, targets=["sst"], forcings=[], levels=[], predict=predict)
    data = Data(ocean(), task)
    moments = (xr.Dataset(dict.fromkeys(NAMES, value)) for value in (280.0, 2.0, 2.0))
    blank = Checkpoint(Architecture(mesh_level=1, width=8, depth=1), task)
    model = GraphCast(blank, Statistics(*moments), data.domain)
    history, time = data.history()
    truth = data.frame(time + task.step)
    loss = model.loss(history, time, [truth])
    [prediction] = model.rollout(history, time, 1)
    errors = ((prediction["sst"] - truth["sst"]) / 2).square()[0, 0].detach().numpy()
    areas = data.domain.grid.area_weights()[:, None] * ~LAND.values
    assert loss.item() == pytest.approx(np.nansum(errors * areas) / areas.sum(), rel=1e-5)
    assert (prediction["sst"][0, 0].isnan().numpy() == LAND).all()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, [*model.parameters()]))


@pytest.mark.parametrize(
    ("name", "times", "named"),
    [
        ("sst", 3, "only a fixed mask"),
        ("sst", 0, "only a fixed mask"),
        ("2m_temperature", slice(None), "NaN, infinite or fill values"),
    ],
)
def test_any_other_nan_is_refused(name, times, named, tmp_path):
    data = ocean()
    data[name][times, 9] = np.nan
    data.to_netcdf(tmp_path / "in.nc")
    path = write_settings(tmp_path, FROM_SCRATCH, settings(tmp_path / "in.nc"))
    assert named in refusal("train", path)


def test_a_level_that_is_all_masked_does_not_hide_a_forecast():
    salt = series(2)["temperature"].where(lambda field: field["level"] > 250).rename("salt")
    leads = pd.to_timedelta([6], "h")
    data = Data(
        salt.expand_dims(step=leads).to_dataset(),
        Task(inputs=["salt"], targets=["salt"], levels=[250, 500]),
    )
    assert len(data.times()) == 2


def test_a_padded_store_trains_as_its_data_alone_does(tmp_path):
    ocean().to_zarr(tmp_path / "plain.zarr", zarr_format=2)
    padded = ocean().reindex(time=pd.date_range("2021-12-20", "2022-01-09", freq="6h"))
    padded.to_zarr(tmp_path / "padded.zarr", zarr_format=2)
    first, second = (
        train(tmp_path / name, FROM_SCRATCH, settings(tmp_path / f"{name}.zarr"), steps=2)
        for name in ("plain", "padded")
    )
    assert first == second


@pytest.mark.parametrize(
    ("first", "last", "most_reads"), [(0, 99_999, 2), (30_001, 81_234, 80), (1, 200, 600)]
)
def test_padding_is_found_in_few_reads(first, last, most_reads):
    times, reads = pd.date_range("1940-01-01", periods=100_000, freq="h"), []

    def is_blank(time):
        reads.append(time)
        return not times[first] <= time <= times[last]

    assert without_padding(times, is_blank).equals(times[first : last + 1])
    assert len(reads) <= most_reads
