import pytest
import xarray as xr
from support.graphcast.weather import GOLDEN


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MESHFUSE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def golden():
    return xr.load_dataset(GOLDEN / "input.nc", decode_timedelta=True).drop_encoding()
