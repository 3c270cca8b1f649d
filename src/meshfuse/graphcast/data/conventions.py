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


def _spelled(scale: float, spellings: str, offset: float = 0.0) -> dict[str, Conversion]:
    return dict.fromkeys(spellings.split(), Conversion(scale, offset))


# Spellings are in lower case, without spaces, underscores, dots and signs of powers.
_GRAVITY = 9.80665
_METRES = "m meter meters metre metres"
_TEMPERATURE = _spelled(1, "k kelvin degk degreek degreesk") | _spelled(
    1, "c °c degc degreec degreesc celsius degreecelsius degreescelsius", 273.15
)
_GEOPOTENTIAL = (
    _spelled(1, "m2s-2 m2/s2 m²/s² jkg-1 j/kg")
    | _spelled(_GRAVITY, f"gpm {_METRES}")
    | _spelled(10 * _GRAVITY, "dam gpdm")
)
_WIND = (
    _spelled(1, "ms-1 m/s") | _spelled(1852 / 3600, "kt kts knot knots") | _spelled(1 / 3.6, "km/h")
)
_UNITS = {
    "2m_temperature": _TEMPERATURE,
    "temperature": _TEMPERATURE,
    "geopotential": _GEOPOTENTIAL,
    "geopotential_at_surface": _GEOPOTENTIAL,
    **{f"{at}{axis}_component_of_wind": _WIND for at in ("", "10m_") for axis in "uv"},
    "vertical_velocity": _spelled(1, "pas-1 pa/s") | _spelled(100, "hpas-1 hpa/s"),
    "mean_sea_level_pressure": _spelled(1, "pa pascal pascals")
    | _spelled(100, "hpa mb mbar millibar millibars")
    | _spelled(1000, "kpa"),
    PRECIPITATION: _spelled(1, _METRES) | _spelled(1e-3, "mm mm/6h mm/6hr kgm-2 kg/m2"),
    "specific_humidity": _spelled(1, "kgkg-1 kg/kg 1") | _spelled(1e-3, "g/kg gkg-1"),
    "land_sea_mask": _spelled(1, "(0-1) 0-1 1 fraction proportion") | _spelled(0.01, "%"),
    SOLAR: _spelled(1, "jm-2 j/m2 j/m² wm-2s") | _spelled(3600, "wm-2 w/m2 w/m²"),
}
_HEIGHTS = ("gh", "orog")


def conversion(name: str, spelling: str, units: object) -> Conversion | None:
    """To the model's units, from those of the variable `spelling`; None if they are not known."""
    text = str(units or "").lower().translate(dict.fromkeys(map(ord, " _*^.")))
    text = text or ("m" if spelling.lower() in _HEIGHTS else "")
    return _UNITS[name].get(text) if text and name in _UNITS else Conversion()
