"""What files call things."""

from collections.abc import Sequence

import xarray as xr

from meshfuse.graphcast.variables import PRECIPITATION, SOLAR

LATITUDE = ("lat", "latitude")
LONGITUDE = ("lon", "longitude")
LEVEL = (
    *("level", "pressure_level", "isobaricInhPa", "isobaricInPa"),
    *("isobaric", "levelist", "plev", "lev", "air_pressure"),
)
MEMBER = ("batch", "number", "member", "realization", "ensemble")
VALID_TIME = ("valid_time", "datetime")
LEAD_TIME = (
    *("step", "prediction_timedelta", "lead_time", "leadtime", "forecast_period"),
    *("lead", "forecast_hour", "fhr"),
)
FORECAST_START = ("forecast_reference_time", "reftime", "init_time")
DATES = (*VALID_TIME, *FORECAST_START)
RELEASE = "expver"  # ECMWF's: 1 for final ERA5, and 5 for the preliminary ERA5T

# ECMWF's short names, as GRIB and as netCDF spell them. `z` is two variables: one has levels.
ALIASES = {
    "2m_temperature": ("t2m", "2t"),
    "mean_sea_level_pressure": ("msl", "prmsl"),
    "10m_u_component_of_wind": ("u10", "10u"),
    "10m_v_component_of_wind": ("v10", "10v"),
    PRECIPITATION: ("tp06", "tp", "total_precipitation"),
    "temperature": ("t",),
    "geopotential": ("z", "gh"),
    "u_component_of_wind": ("u",),
    "v_component_of_wind": ("v",),
    "vertical_velocity": ("w",),
    "specific_humidity": ("q",),
    SOLAR: ("tisr",),
    "geopotential_at_surface": ("z", "geopotential", "orog"),
    "land_sea_mask": ("lsm",),
}
HEIGHTS = ("gh", "orog")  # in metres, if the file gives no units
SIX_HOUR_TOTALS = (PRECIPITATION, "tp06")  # the names that say their window


def find_coordinate(array: xr.DataArray, names: Sequence[str]) -> xr.DataArray | None:
    """The coordinate with one of these names or standard names; an axis before a scalar."""
    wanted = {name.lower() for name in names}
    found = [
        name
        for name, coordinate in array.coords.variables.items()
        if {str(name).lower(), str(coordinate.attrs.get("standard_name"))} & wanted
    ]
    best = max(found, key=lambda name: array.coords.variables[name].ndim, default=None)
    return None if best is None else array.coords[best]
