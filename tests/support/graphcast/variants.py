"""Inputs for the configurations in golden/variants, cut from the golden input."""

import numpy as np
import xarray as xr


def variant_input(name, golden):
    if name == "operational":  # two members, half a year apart, and the sun is not stored
        data = golden.drop_vars("toa_incident_solar_radiation")
        timed = [key for key in data if "batch" in data[key].dims]
        other = data[timed].roll(lon=7)
        other["datetime"] = other["datetime"] + np.timedelta64(4500, "h")
        return data.drop_vars([*timed, "datetime"]).merge(xr.concat([data[timed], other], "batch"))
    if name == "custom":  # no poles, unequal spacings, and longitudes that do not start at zero
        data = golden.isel(lat=slice(0, 18), lon=slice(None, None, 2))
        data = data.assign_coords(lat=data["lat"] + 5, lon=data["lon"] + np.float32(1.7))
        data["Soil"] = data["10m_v_component_of_wind"] / 10
        return data.rename({"specific_humidity": "Ozone", "land_sea_mask": "lakes"})
    return golden
