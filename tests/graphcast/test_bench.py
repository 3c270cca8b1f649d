"""The suite's own code, at a size that a CPU runs."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import meshfuse
from meshfuse.bench import graphcast as suite
from meshfuse.bench.job import Job
from meshfuse.bench.weather import Weather, globe
from meshfuse.distributed import World
from meshfuse.graphcast import Architecture, Schedule, Task

SMALL = suite.Setup(
    10,
    Architecture(mesh_level=1, width=32, depth=1),
    Task(levels=[500]),
    1,
    Schedule(chunks=2),
    2,
    2,
)


@pytest.mark.parametrize(
    "measure", [partial(suite.one_step, SMALL, 1), partial(suite.forward_and_backward, SMALL)]
)
def test_a_measurement_checks_its_results(measure):
    result = measure(Job())
    assert result.accurate
    assert 1e-4 < result.figures["error"] < 0.1
    assert result.figures["peak_bytes"] > 684 * 3 * 32 * 2


def test_fine_tuning_and_the_whole_command_run():
    assert suite.fine_tuning(SMALL, Job()).figures["seconds"] > 0
    assert suite.whole_command(SMALL, Job()).figures["bytes_written"] == 2 * 11 * 684 * 4


def test_further_forecasts_are_timed():
    figures = suite.further_forecasts(replace(SMALL, starts=3), Job()).figures
    assert figures["seconds"] > 0
    assert (figures["bytes_read"], figures["bytes_written"]) == (2 * 11 * 684 * 4, 2 * 5 * 684 * 4)


def test_a_rank_of_four_holds_less():
    assert (
        suite.one_of_four(SMALL, Job()).figures["peak_bytes"]
        < 0.6 * suite._training(SMALL, World())[3]
    )


@pytest.mark.usefixtures("separate_layers")  # as its real width of 512 is
def test_the_plain_network_is_fused_throughout():
    grid_nodes, mesh_nodes, graphs = globe(1, 30)
    network = Weather(mesh_nodes, graphs, 21, 5, 16, 2).half()
    x = torch.randn(grid_nodes, 21).half()
    if torch.cuda.is_available():
        network, x = network.cuda(), x.cuda()
    report = meshfuse.explain(network, (x,), options={"meshfuse.force": True})
    assert report.applied == {"split_linear": 4, "affine": 15, "norm": 14, "segment_sum": 4}
