import pytest
import torch
from support import DEVICE

pytest.importorskip("xarray")

from meshfuse.bench import masks
from meshfuse.bench.job import Job


def test_a_point_sees_one_in_a_hundred():
    assert masks.within_radius(2000, DEVICE).float().mean() == pytest.approx(0.01, rel=0.05)


def test_the_band_holds_each_nodes_neighbours():
    neighbours = masks.weathernext2._neighbours(2)
    bands = masks.weathernext2._as_bands(masks.weathernext2._within(1, neighbours, DEVICE))
    degrees = bands.sum(-1).flatten()[:162].tolist()
    assert sorted(degrees) == [6] * 12 + [7] * 150


def test_a_case_is_checked(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(masks, "WIDTH", 16)
    result = masks.points(masks.causal, torch.float16, 8, DEVICE, Job())
    assert (result.accurate, result.figures["backward"]) == (True, True)
