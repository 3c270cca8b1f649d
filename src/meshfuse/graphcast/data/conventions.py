"""What files call things, and the units that they use."""

from typing import NamedTuple

from meshfuse.graphcast.variables import PRECIPITATION, SOLAR

LATITUDE = ("lat", "latitude")
LONGITUDE = ("lon", "longitude")
LEVEL = (
    *("level", "pressure_level", "isobaricInhPa", "isobaricInPa"),
    *("isobaric", "levelist", "plev", "lev", "air_pressure"),
)
MEMBER = ("batch", "number", "member", "realization", "ensemble")
VALID_TIME = ("valid_time", "datetime")
LEAD_TIME = ("step", "prediction_timedelta")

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
# Totals over a period that their name does not tell: one hour, in ERA5.
OPEN_TOTALS = ("tp", "total_precipitation")
PRECIPITATION_HOURS = 6


class Conversion(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0


_GRAVITY = 9.80665
_CELSIUS = dict.fromkeys(("c", "degc", "°c", "celsius", "degreescelsius"), Conversion(1, 273.15))
_HEIGHT = dict.fromkeys(("m", "gpm"), Conversion(_GRAVITY))
_CONVERSIONS = {
    "2m_temperature": _CELSIUS,
    "temperature": _CELSIUS,
    "geopotential": _HEIGHT,
    "geopotential_at_surface": _HEIGHT,
    "mean_sea_level_pressure": dict.fromkeys(("hpa", "mb", "mbar", "millibars"), Conversion(100)),
    PRECIPITATION: dict.fromkeys(("mm", "kgm-2", "kg/m2"), Conversion(1e-3)),
    "specific_humidity": dict.fromkeys(("g/kg", "gkg-1"), Conversion(1e-3)),
    "land_sea_mask": {"%": Conversion(0.01)},
    SOLAR: dict.fromkeys(("wm-2", "w/m2"), Conversion(3600)),
}


def conversion(name: str, units: object) -> Conversion:
    """To the model's units. Units that are absent or unknown are taken to be the model's."""
    spelling = str(units).lower().translate(dict.fromkeys(map(ord, " _*^")))
    return _CONVERSIONS.get(name, {}).get(spelling, Conversion())
