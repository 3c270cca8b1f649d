"""From a file's units to the model's, by UDUNITS, the library that CF's conventions name."""

import re
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meshfuse.extras import require_extra
from meshfuse.graphcast.variables import PRECIPITATION, SOLAR

if TYPE_CHECKING:
    from cf_units import Unit

MODEL_UNITS = {
    "2m_temperature": "K",
    "temperature": "K",
    "geopotential": "m2 s-2",
    "geopotential_at_surface": "m2 s-2",
    **{f"{at}{axis}_component_of_wind": "m s-1" for at in ("", "10m_") for axis in "uv"},
    "vertical_velocity": "Pa s-1",
    "mean_sea_level_pressure": "Pa",
    PRECIPITATION: "m",
    "specific_humidity": "1",
    "land_sea_mask": "1",
    SOLAR: "J m-2",
}
# Other quantities that files give for one of the model's. Each is written as the amount that
# equals one of the model's units: a height times gravity, and rain as a mass of water.
_EQUIVALENTS = {"m2 s-2": "m / 9.80665", "m": "1000 kg m-2"}
_ACCUMULATED = ("m", "J m-2")  # which a file may also give as a mean rate

# Spellings in weather files that UDUNITS lacks or reads otherwise: to it, "C" is a coulomb and
# "mb" a millibarn. They are in lower case, without spaces, underscores, dots and signs of powers.
_MISSPELLED = {
    "K": "k degk degreek degreesk degreeskelvin",
    "degC": "c °c degc degreec degreesc degreecelsius degreescelsius",
    "degF": "f °f degf degreef degreesf degreefahrenheit degreesfahrenheit",
    "m": "m gpm mofwater mofwaterequivalent",
    "mm": "mm",
    "dam": "dam gpdm gpdam",
    "m2 s-2": "m2s-2 m2/s2 m²/s² jkg-1 j/kg",
    "m s-1": "ms-1 m/s",
    "knot": "kt kts kn",
    "km h-1": "km/h kmh-1 kph",
    "mile h-1": "mph",
    "Pa": "pa",
    "hPa": "hpa mb mbar",
    "kPa": "kpa",
    "Pa s-1": "pas-1 pa/s",
    "hPa s-1": "hpas-1 hpa/s mb/s mbs-1",
    "hPa day-1": "mb/day mbday-1",
    "kg m-2": "kgm-2 kg/m2",
    "kg m-2 s-1": "kgm-2s-1 kg/m2/s",
    "1": "kgkg-1 kg/kg (0-1) 0-1 fraction frac proportion dimensionless unitless none - ~",
    "g kg-1": "gkg-1 g/kg",
    "J m-2": "jm-2 j/m2 j/m² wm-2s",
    "W m-2": "wm-2 w/m2 w/m²",
}
_SPELLINGS = {text: units for units, texts in _MISSPELLED.items() for text in texts.split()}
# An amount in so many hours. UDUNITS would multiply by the number in "mm 6h-1".
_HOURS = r"\(?([1-9]\d{0,2}) ?(?:h|hrs?|hours?)\)?"
_PER_PERIOD = re.compile(rf"(.+?)(?: ?/ ?{_HOURS}| {_HOURS}(?:\^|\*\*)?-1)")


class Conversion(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    is_rate: bool = False  # the result is per second, and has to be multiplied by its window


def split_period(units: str) -> tuple[str, int] | None:
    """The amount and the hours, of units such as "mm/6h"."""
    found = _PER_PERIOD.fullmatch(units.strip())
    return (found[1], int(found[2] or found[3])) if found else None


def respelled(units: str) -> str:
    if period := split_period(units):
        return f"({respelled(period[0])}) / ({period[1]} h)"
    return _SPELLINGS.get(units.lower().translate(dict.fromkeys(map(ord, " _*^."))), units)


def _parse(units: str) -> "Unit | None":
    require_extra("graphcast", "cf_units")  # only here, since the model itself does without
    from cf_units import Unit, suppress_errors

    try:
        with suppress_errors():  # or UDUNITS also prints them
            unit = Unit(respelled(units))
    except ValueError:
        return None
    return unit if unit.is_udunits() and not unit.is_time_reference() else None


@cache
def conversion(units: str, target: str) -> Conversion | None:
    """None if either is unknown, or if they measure different things."""
    given, wanted = _parse(units), _parse(target)
    if given is None or wanted is None:
        return None
    from cf_units import Unit

    amounts = [wanted, Unit(_EQUIVALENTS[target])] if target in _EQUIVALENTS else [wanted]
    rates = [amount / Unit("s") for amount in amounts if target in _ACCUMULATED]
    for unit in amounts + rates:
        # `is_convertible` would also accept the reciprocal, such as seconds per metre.
        if (given / unit).is_dimensionless():
            zero, one = (given.convert(value, unit) for value in (0.0, 1.0))
            return Conversion(one - zero, zero, unit in rates)
    return None


def are_equal(units: str, other: str) -> bool:
    """Whether they are two spellings of the same units."""
    found = conversion(units, other)
    return units == other or bool(found and np.allclose(found, Conversion()))
