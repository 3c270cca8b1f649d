"""Which field is used where files overlap, in any order of the files."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.graphcast.gribs import eccodes, grib, message

from meshfuse.graphcast import Data, Grid, InputError, Task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAME, GRID, NOON = "2m_temperature", Grid.regular(10), pd.Timestamp("2020-01-01T12")
TASK = Task(inputs=[NAME], targets=[NAME])
TRUTH = np.random.default_rng(0).normal(280, 10, GRID.shape).astype(np.float32)


def field(error=0.0, lead=None, name="t2m", **coordinates):
    coordinates |= {"valid_time": [NOON], "lat": GRID.lat, "lon": GRID.lon}
    if lead is not None:
        coordinates["step"] = pd.Timedelta(hours=lead)
    return xr.Dataset({name: (("valid_time", "lat", "lon"), TRUTH[None] + error)}, coordinates)


def in_grib(error, lead, **keys):
    return message(TRUTH + error, NOON - pd.Timedelta(hours=lead), lead, shortName="2t", **keys)


def read(sources):
    return Data(sources, TASK).frame(NOON)[NAME][0, 0]


def releases(final, preliminary):
    return xr.concat([field(preliminary), field(final)], pd.Index([5, 1], name="expver"))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "sources",
    [
        [field(1, 6), field(0, 0)],
        [field(1, 12, NAME), field(0, 6)],
        [field(1, 6), field()],
        [field(1, time=NOON - pd.Timedelta(hours=6)), field(0, time=NOON)],
        [field(np.nan, 0), field(0, 6)],
        [field(1, expver="0005"), field(0, expver="0001")],
        [field(1, expver=("valid_time", ["0005"])), field(0, expver=1)],
        [releases(0, 1)],
        [releases(np.nan, 0)],
        [field(), field(name=NAME)],
    ],
    ids=range(10),
)
def test_the_shortest_lead_and_the_final_release_win(sources, order):
    np.testing.assert_array_equal(read(sources[::order]), TRUTH)


@pytest.mark.parametrize("order", [1, -1])
def test_the_same_holds_within_one_grib_file(order, tmp_path):
    def release(error, lead, label):
        local = {"setLocalDefinition": 1, "experimentVersionNumber": label}
        return in_grib(error, lead, **local)

    messages = [release(2, 6, "0001"), release(1, 0, "0005"), release(0, 0, "0001")]
    np.testing.assert_allclose(read(grib(tmp_path / "t", *messages[::order])), TRUTH, atol=1e-4)


@pytest.mark.parametrize(
    "sources",
    [
        [field(), field(0.1)],
        [field(0, 6), field(0.1, 6, NAME)],
        [field(), field(0.1, expver=5)],
        [releases(0, 0.1).drop_vars("expver")],
    ],
)
def test_other_overlaps_that_differ_are_refused(sources):
    with pytest.raises(InputError, match=r"dataset.* differ by up to 0.1 at 2020-01-01 12:00"):
        read(sources)


def test_packing_is_no_difference_and_the_finer_copy_is_used(tmp_path):
    packing = {"dtype": "int16", "scale_factor": 0.05, "add_offset": 280, "_FillValue": -32767}
    field().to_netcdf(tmp_path / "packed.nc", encoding={"t2m": packing})
    coarse = grib(tmp_path / "coarse", in_grib(0, 0, bitsPerValue=10))
    np.testing.assert_array_equal(read([tmp_path / "packed.nc", coarse, field()]), TRUTH)


def test_static_fields_must_agree_too():
    task = Task(inputs=[NAME, "geopotential_at_surface"], targets=[NAME])
    same = Data([field(), field(name="z"), field(name="z")], task)
    np.testing.assert_array_equal(same.domain.statics["geopotential_at_surface"][0, 0], TRUTH)
    with pytest.raises(InputError, match=r"z in dataset \d and z in dataset \d differ"):
        Data([field(), field(name="z"), field(9, name="z")], task)


def test_grib_is_read_in_its_own_order_of_points(tmp_path):
    west = {"longitudeOfFirstGridPointInDegrees": 350, "longitudeOfLastGridPointInDegrees": 0}
    westward = message(TRUTH[:, ::-1], NOON, shortName="2t", iScansNegatively=1, **west)
    by_column = message(TRUTH[::-1].T[::-1], NOON, shortName="2t", jPointsAreConsecutive=1)
    for content in (westward, by_column):
        np.testing.assert_allclose(read(grib(tmp_path / "t", content)), TRUTH, atol=1e-4)


def test_missing_values_of_grib_are_refused(tmp_path):
    holed = np.where(TRUTH.max() == TRUTH, 9999, TRUTH)
    with pytest.raises(InputError, match="has 1 NaN"):
        read(grib(tmp_path / "t", message(holed, NOON, shortName="2t", bitmapPresent=1)))


def test_another_grid_in_grib_matters_only_if_it_is_needed(tmp_path):
    spectral = eccodes.codes_get_message(eccodes.codes_grib_new_from_samples("sh_pl_grib2"))
    path = grib(tmp_path / "t", spectral, in_grib(0, 0))
    np.testing.assert_allclose(read(path), TRUTH, atol=1e-4)
    with pytest.raises(InputError, match="not on a regular latitude-longitude grid"):
        Data(path, Task(inputs=["temperature"], targets=["temperature"]))
