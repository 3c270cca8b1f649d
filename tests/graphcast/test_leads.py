"""A forecast's lead is added to its dates once, however the file stores it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from meshfuse.graphcast import Data, Grid, InputError, Task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAME, GRID = "2m_temperature", Grid.regular(30)
TASK = Task(inputs=[NAME], targets=[NAME])
VALID = pd.date_range("2020-01-01T12", periods=3, freq="6h")
LEAD = np.timedelta64(12, "h").astype("m8[ns]")
STARTS, LEADS = VALID - LEAD, VALID - VALID[0] + LEAD


def dated(times, **attributes):
    values = np.full((3, *GRID.shape), 280.0) + np.arange(3)[:, None, None]
    axes = {"time": ("time", times, attributes), "lat": GRID.lat, "lon": GRID.lon}
    return xr.Dataset({"t2m": (("time", "lat", "lon"), values)}, axes)


FILES = {
    "in h": dated(STARTS).assign_coords(step=((), 12, {"units": "h"})),
    "in days": dated(STARTS).assign_coords(lead=((), 0.5, {"units": "d"})),
    "a plain variable": dated(STARTS).assign(step=LEAD),
    "an axis of any name": dated(STARTS).expand_dims(tau=[LEAD]),
    "a standard name": dated(STARTS).assign_coords(
        fp=((), LEAD, {"standard_name": "forecast_period"})
    ),
    "starts by their standard name": dated(
        STARTS, standard_name="forecast_reference_time"
    ).assign_coords(step=LEAD),
    "valid by their standard name": dated(VALID, standard_name="time").assign_coords(step=LEAD),
    "valid, since they advance with it": dated(VALID).assign_coords(step=("time", LEADS)),
    "valid, beside a count": dated(VALID).rename(time="valid_time").assign_coords(step=12),
    "no lead": dated(VALID).assign_coords(step=0),
}


@pytest.mark.parametrize("kind", FILES)
def test_fields_are_read_at_their_valid_times(kind, tmp_path):
    FILES[kind].to_netcdf(tmp_path / "in.nc")
    for source in (FILES[kind], tmp_path / "in.nc"):
        data = Data(source, TASK)
        assert data.times().tolist() == VALID.tolist()
        assert data.frame(VALID[1])[NAME].unique().tolist() == [281]


def test_a_lead_without_units_is_refused():
    with pytest.raises(InputError, match="the lead 'step' in the dataset has no units of time"):
        Data(dated(STARTS).assign_coords(step=12), TASK)
