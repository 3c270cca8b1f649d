"""What CF's conventions call the variables and the coordinates of a forecast."""

from meshfuse.graphcast.variables import PRECIPITATION

LATITUDE = {"standard_name": "latitude", "units": "degrees_north", "axis": "Y"}
LONGITUDE = {"standard_name": "longitude", "units": "degrees_east", "axis": "X"}
LEVEL = {"standard_name": "air_pressure", "units": "hPa", "positive": "down", "axis": "Z"}
VALID_TIME = {"standard_name": "time", "long_name": "valid time"}
START = {"standard_name": "forecast_reference_time", "long_name": "start of the forecast"}
LEAD = {"standard_name": "forecast_period", "long_name": "lead time"}
MEMBER = {"standard_name": "realization", "long_name": "ensemble member"}

# The standard name and the long name.
_NAMES = {
    "2m_temperature": ("air_temperature", "2 m temperature"),
    "mean_sea_level_pressure": ("air_pressure_at_mean_sea_level", "mean sea-level pressure"),
    "10m_u_component_of_wind": ("eastward_wind", "10 m eastward wind"),
    "10m_v_component_of_wind": ("northward_wind", "10 m northward wind"),
    PRECIPITATION: (
        "lwe_thickness_of_precipitation_amount",
        "precipitation in the 6 h before the valid time",
    ),
    "temperature": ("air_temperature", "temperature"),
    "geopotential": ("geopotential", "geopotential"),
    "u_component_of_wind": ("eastward_wind", "eastward wind"),
    "v_component_of_wind": ("northward_wind", "northward wind"),
    "vertical_velocity": ("lagrangian_tendency_of_air_pressure", "vertical velocity"),
    "specific_humidity": ("specific_humidity", "specific humidity"),
}


def describe(name: str, units: str, stated: dict[str, object]) -> dict[str, str]:
    """A variable's attributes. A user's own variable keeps the names `stated` in its input."""
    keys = ("standard_name", "long_name")
    names = _NAMES.get(name) or (stated.get(keys[0], ""), stated.get(keys[1], name))
    attributes = {**dict(zip(keys, map(str, names), strict=True)), "units": units}
    return {key: text for key, text in attributes.items() if text not in ("", "unknown")}
