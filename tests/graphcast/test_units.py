"""Units, the kind of the levels, and fields that are far from their statistics."""

import numpy as np
import pytest
import xarray as xr
from support.graphcast.weather import STATISTICS, TASK

from meshfuse.graphcast import Data, InputError, Task
from meshfuse.graphcast.data.units import MODEL_UNITS, conversion
from meshfuse.graphcast.variables import PRECIPITATION

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("name", "spellings", "ten_is"),
    [
        ("temperature", "K|kelvin|degrees_K", 10),
        ("temperature", "C|°C|deg C|degrees Celsius|celsius", 283.15),
        ("temperature", "degF|F|Fahrenheit", 260.92778),
        ("geopotential", "m**2 s**-2|m²/s²|J kg-1", 10),
        ("geopotential", "gpm|m|metres|Geopotential meter", 98.0665),
        ("geopotential", "dam|gpdm", 980.665),
        ("u_component_of_wind", "m s**-1|ms-1|M/S|m.s-1|meter/second", 10),
        ("u_component_of_wind", "kt|Knots", 5.144444),
        ("u_component_of_wind", "mph", 4.4704),
        ("mean_sea_level_pressure", "hPa|mb|millibars", 1000),
        ("vertical_velocity", "hPa/h", 1000 / 3600),
        (PRECIPITATION, "mm|kg m**-2|kg/m^2", 0.01),
        (PRECIPITATION, "m of water equivalent", 10),
        (PRECIPITATION, "inches", 0.254),
        ("specific_humidity", "g kg**-1|g/kg", 0.01),
        ("land_sea_mask", "(0 - 1)|Proportion|1|~", 10),
        ("land_sea_mask", "%|percent", 0.1),
    ],
)
def test_units_are_converted(name, spellings, ten_is, capfd):
    for units in spellings.split("|"):
        scale, offset, is_rate = conversion(units, MODEL_UNITS[name])
        assert (10 * scale + offset, is_rate) == (pytest.approx(ten_is), False), units
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("geopotential", "bananas"),
        ("geopotential", "unknown"),
        ("vertical_velocity", "m s-1"),
        ("u_component_of_wind", "s/m"),
        ("temperature", "days since 2000-01-01"),
    ],
)
def test_units_that_cannot_be_converted_are_refused(name, units, golden, capfd):
    golden[name].attrs["units"] = units
    with pytest.raises(InputError, match=f"the units '{units}' of {name} in the dataset"):
        Data(golden, TASK)
    assert capfd.readouterr().err == ""


def test_a_variable_of_ones_own_has_the_same_units_in_all_files(golden):
    def parts(*units):
        own = golden["2m_temperature"].rename("own")
        return [own[:, [at]].assign_attrs(units=u).to_dataset() for at, u in enumerate(units)]

    task = Task(inputs=["own"], targets=["own"])
    assert len(Data(parts("K", "kelvin"), task).times()) == 2
    with pytest.raises(InputError, match="is in 'K', and own in dataset 2 in 'degC'"):
        Data(parts("K", "degC"), task)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("mean_sea_level_pressure", lambda x: x / 100, "lies 111 standard deviations"),
        ("2m_temperature", lambda x: x - 273.15, "standard deviations"),
        ("geopotential", lambda x: x.where(x["level"] != 500, x / 9.8), "standard deviations"),
        ("temperature", lambda x: x.where(x["time"] > x["time"][0], x - 273), "at 2022-01-01 00"),
        ("10m_u_component_of_wind", lambda x: x * 100, "times the spread"),
        ("vertical_velocity", lambda x: x / 100, "times the spread"),
        ("geopotential_at_surface", lambda x: x / 9.80665, "0.102 times the spread"),
    ],
)
def test_a_field_that_is_far_from_its_statistics_is_refused(name, change, named, golden):
    with pytest.raises(InputError, match=f"{name} in the dataset .*{named}"):
        Data(golden.assign({name: change(golden[name])}), TASK, statistics=STATISTICS).history()


def test_extreme_weather_is_not(golden):
    golden["2m_temperature"] += 8
    golden["mean_sea_level_pressure"][..., 3, 4] = 87000
    golden[PRECIPITATION] *= 0
    history, _ = Data(golden, TASK, statistics=STATISTICS).history()
    assert history[0]["mean_sea_level_pressure"].min() == 87000


LOW = Task(inputs=["temperature"], targets=["temperature"], levels=[1, 2, 3])


def on_levels(golden, levels, of_variable=(), **attributes):
    values = golden["temperature"].isel(level=np.arange(len(levels)) % 3).assign_attrs(of_variable)
    return values.assign_coords(level=xr.Variable("level", levels, attributes)).to_dataset()


@pytest.mark.parametrize(
    ("levels", "attributes", "named"),
    [
        ([1, 2, 3], {"long_name": "model_level_number"}, "its long_name"),
        ([1, 2, 3], {"units": "1"}, "its units are '1'"),
        ([1, 2, 3], {"units": "m"}, "its units are 'm'"),
        ([1, 2, 3], {"units": "hPa", "long_name": "hybrid level at midpoints"}, "its long_name"),
        ([1, 2, 3], {"of_variable": {"GRIB_typeOfLevel": "hybrid"}}, "GRIB_typeOfLevel"),
        (range(1, 138), {}, "counts from 1 to 137"),
    ],
)
def test_model_levels_are_refused(levels, attributes, named, golden):
    with pytest.raises(InputError, match=f"'level' of temperature in .* not pressure: .*{named}"):
        Data(on_levels(golden, list(levels), **attributes), LOW)


@pytest.mark.parametrize(
    ("levels", "attributes"),
    [
        ([1, 2, 3, 5, 7], {}),
        ([1, 2, 3, 4], {"units": "millibars", "of_variable": {"GRIB_typeOfLevel": "hybrid"}}),
        ([100, 200, 300], {"units": "Pascal"}),
        ([0.1, 0.2, 0.3], {"units": "kPa"}),
    ],
)
def test_the_highest_pressure_levels_are_not(levels, attributes, golden):
    history, _ = Data(on_levels(golden, levels, **attributes), LOW).history()
    np.testing.assert_array_equal(history[0]["temperature"], golden["temperature"][:, 0])
