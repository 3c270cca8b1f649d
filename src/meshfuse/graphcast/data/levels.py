"""A variable's pressure levels, and telling them from a model's own levels."""

import re

import numpy as np
import xarray as xr

from meshfuse.arrays import Doubles
from meshfuse.graphcast.data import conventions
from meshfuse.graphcast.data.units import conversion

_MAX_HPA = 1100  # levels that go beyond it are in Pa
_OTHER_KINDS = re.compile(r"model.level|hybrid|sigma|isentropic|height|altitude|depth", re.I)
# So many levels in a row, one apart, are a count. Pressure levels begin 1, 2, 3, 5.
_COUNTED = 4


def level_coordinate(array: xr.DataArray) -> xr.DataArray | None:
    return conventions.find_coordinate(array, conventions.LEVEL)


def why_not_pressure(array: xr.DataArray, level: xr.DataArray) -> str | None:
    """What shows that `level`, a coordinate of `array`, is no pressure."""
    units = str(level.attrs.get("units", "")).strip()
    if units and conversion(units, "hPa") is None:
        return f"its units are {units!r}"
    # Hybrid levels often have a nominal pressure, so the names count even beside such units.
    for key in ("standard_name", "long_name"):
        text = str(level.attrs.get(key, ""))
        if _OTHER_KINDS.search(text) and not (units and re.match("pressure|isobaric", text, re.I)):
            return f"its {key} is {text!r}"
    if "formula_terms" in level.attrs:
        return "it has formula_terms"
    if units:
        return None
    if _OTHER_KINDS.search(kind := str(array.attrs.get("GRIB_typeOfLevel", ""))):
        return f"GRIB_typeOfLevel is {kind!r}"
    is_numeric = level.dtype.kind in "fiu" and level.size >= _COUNTED
    if is_numeric and (np.diff(np.sort(level.values.ravel())) == 1).all():
        return f"it has no units, and counts from {level.values.min():g} to {level.values.max():g}"
    return None


def in_hectopascals(level: xr.DataArray, values: Doubles) -> Doubles:
    default = "Pa" if level.name == "isobaricInPa" else "hPa"
    found = conversion(str(level.attrs.get("units", "")).strip() or default, "hPa")
    values = values * found.scale if found else values
    return values / 100 if values.max() > _MAX_HPA else values
