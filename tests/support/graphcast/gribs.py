"""Writing GRIB2 on the golden grid."""

import numpy as np
import pandas as pd
import pytest

eccodes = pytest.importorskip("eccodes")

RAIN = {"discipline": 0, "parameterCategory": 1, "parameterNumber": 8}  # in kg/m²


def message(values, base, step=0, since=None, **keys):
    """`values` is [lat, lon] from the south. With `since`, it is a total from that step."""
    handle, base = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2"), pd.Timestamp(base)
    header = {"centre": "kwbc" if keys.items() >= RAIN.items() else "ecmf", "Ni": 36, "Nj": 19}
    header |= {f"{axis}DirectionIncrementInDegrees": 10 for axis in "ij"}
    for point, lat, lon in (("First", 90, 0), ("Last", -90, 350)):
        header[f"latitudeOf{point}GridPointInDegrees"] = lat
        header[f"longitudeOf{point}GridPointInDegrees"] = lon
    header |= {"dataDate": int(f"{base:%Y%m%d}"), "dataTime": 100 * base.hour}
    if since is None:
        header["step"] = step
    else:
        header |= {"productDefinitionTemplateNumber": 8, "typeOfStatisticalProcessing": 1}
        header["stepRange"] = f"{since}-{step}"
    for key, value in (header | {"bitsPerValue": 24} | keys).items():
        eccodes.codes_set(handle, key, value)
    eccodes.codes_set_values(handle, np.asarray(values, float)[::-1].ravel())
    content = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return content


def grib(path, *messages):
    path.write_bytes(b"".join(messages))
    return path
