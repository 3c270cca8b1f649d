"""The variables of the published models, and the tensors that carry variables."""

from torch import Tensor

# The weather at one time: name -> [batch, levels, lat, lon], in physical units. A variable without
# levels has one, and an axis along which a variable is constant may have length one.
Frame = dict[str, Tensor]

PRECIPITATION = "total_precipitation_6hr"
SURFACE = (
    "2m_temperature",
    "mean_sea_level_pressure",
    "10m_v_component_of_wind",
    "10m_u_component_of_wind",
    PRECIPITATION,
)
UPPER_AIR = (
    "temperature",
    "geopotential",
    "u_component_of_wind",
    "v_component_of_wind",
    "vertical_velocity",
    "specific_humidity",
)
SOLAR = "toa_incident_solar_radiation"
CLOCK = ("year_progress_sin", "year_progress_cos", "day_progress_sin", "day_progress_cos")
COMPUTED = (SOLAR, *CLOCK)
STATIC = ("geopotential_at_surface", "land_sea_mask")

LEVELS_37 = (
    *(1, 2, 3, 5, 7, 10, 20, 30, 50, 70),
    *range(100, 251, 25),
    *range(300, 751, 50),
    *range(775, 1001, 25),
)
