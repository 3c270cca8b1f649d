"""The suite's own code, at a size that any device runs."""

from functools import partial

import pytest
import torch
from support import DEVICE

from meshfuse.bench import norm, norm_plot
from meshfuse.bench.job import Job
from meshfuse.bench.timing import copy_bandwidth


def test_a_shape_is_measured_checked_summed_up_and_drawn(tmp_path, monkeypatch, no_code_to_build):
    monkeypatch.setattr(norm, "copy_bandwidth", partial(copy_bandwidth, size=1 << 20))
    device = torch.device(DEVICE)
    result = norm.measure((8, 32), torch.float32, device, Job())
    assert result.accurate
    assert result.figures["fused"]
    times = result.figures["milliseconds"]
    speed = norm.summary([result]).figures["speedup"]
    assert speed == pytest.approx(times["stock"] / times["ours"])
    norm_plot.draw([{"suite": "norm", **result.figures}], tmp_path / "plot.svg")
    assert "meshfuse, float32" in (tmp_path / "plot.svg").read_text()
