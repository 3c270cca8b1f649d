from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import DEVICE
from support.graphcast.weather import CHECKPOINT, GOLDEN, STATISTICS, TASK, build

from meshfuse.diagnostics.measure import extra_bytes
from meshfuse.graphcast import (
    Architecture,
    Backbone,
    Checkpoint,
    Data,
    Domain,
    Edges,
    GraphCast,
    Graphs,
    Grid,
    InputError,
    Schedule,
    Scheduled,
    Statistics,
    Task,
    build_graphs,
)
from meshfuse.graphcast.forcings import compute_forcings, sunbeams
from meshfuse.graphcast.layout import Layout
from meshfuse.graphcast.memory import Workload
from meshfuse.graphcast.transfer import Transfer
from meshfuse.graphcast.variables import SOLAR, STATIC

CPU = torch.device("cpu")


def any_graphs(grid=23, mesh=7):
    def edges(senders, receivers, count):
        ends = torch.randint(senders, (count,)), torch.randint(receivers, (count,))
        return Edges(*ends, torch.randn(count, 2))

    nodes = torch.randn(grid, 5), torch.randn(mesh, 5)
    return Graphs(*nodes, edges(grid, mesh, 19), edges(mesh, mesh, 30), edges(mesh, grid, 40))


@pytest.mark.parametrize("norm", ["layer", "rms", "none"])
@pytest.mark.parametrize("chunks", [1, 4, 200])
def test_any_graphs_any_batch_and_any_schedule(norm, chunks):
    architecture = Architecture(width=8, depth=2, norm=norm)
    backbone = Backbone(6, 3, architecture, node_features=5, edge_features=2).double()
    graphs, x = any_graphs(), torch.randn(2, 3, 23, 6, dtype=torch.float64, requires_grad=True)
    alone = torch.stack([backbone(member, graphs) for member in x.flatten(0, 1)]).view(2, 3, 23, 3)
    together = Scheduled(backbone, graphs, Schedule(chunks=chunks, recompute="all"))(x)
    torch.testing.assert_close(together, alone)
    leaves = [x, *backbone.parameters()]
    grads = (torch.autograd.grad(y.square().sum(), leaves) for y in (together, alone))
    torch.testing.assert_close(*grads)


def test_the_published_model_has_its_parameters():
    with torch.device("meta"):
        backbone = Backbone(471, 227, Architecture())
    assert sum(p.numel() for p in backbone.parameters()) == 36_348_131 - 526_336  # less the idle


@pytest.mark.parametrize("predict", ["increment", "state"])
def test_an_output_of_zero_is_persistence_or_the_mean(predict):
    model, history, time, _ = build(
        checkpoint=replace(CHECKPOINT, task=replace(TASK, predict=predict))
    )
    for parameter in model.backbone.decoder.output.parameters():
        parameter.detach().zero_()
    [prediction] = model.rollout(history, time, 1)
    name = "2m_temperature"
    expected = history[-1][name] if predict == "increment" else STATISTICS.mean[name].item()
    assert (prediction[name].cpu() == expected).all()


def test_a_second_rollout_sees_new_weights():
    model, history, time, _ = build()
    with torch.no_grad():
        [before] = model.rollout(history, time, 1)
        model.backbone.decoder.embed_edges.offset.add_(1)
        [after] = model.rollout(history, time, 1)
    assert not torch.equal(before["temperature"], after["temperature"])


def test_the_sun_is_theirs(golden):
    times, grid = golden["datetime"].values[0], Grid(golden["lat"].values, golden["lon"].values)
    ours = compute_forcings([SOLAR], times, grid, torch.device(DEVICE))[SOLAR][:, 0].cpu()
    np.testing.assert_allclose(ours, golden[SOLAR][0], atol=3e-5 * ours.max().item())


@pytest.mark.parametrize("time", ["1940-06-21T03", "2021-03-20T10", "2040-12-31T23:30"])
def test_the_running_sum_is_the_trapezoid_rule(time):
    times, grid = np.array([time], "datetime64[s]"), Grid.regular(6)
    plain = np.maximum(grid.points().positions() @ sunbeams(times)[:, 0], 0).sum(1)
    ours = compute_forcings([SOLAR], times, grid, CPU)[SOLAR].flatten()
    np.testing.assert_allclose(ours, plain, atol=3)  # of 5e6
    assert (ours == 0).float().mean() > 0.4


@pytest.mark.gpu
def test_frames_cross_to_the_host_and_back_while_the_gpu_works():
    transfer, sent = Transfer(torch.device("cuda", 0)), {"x": torch.randn(1 << 24)}
    with ThreadPoolExecutor(1) as files:
        values = files.submit(transfer.upload, sent).result()["x"]
        arrivals = [transfer.download({"x": values + step}) for step in range(8)]
        for step, arrival in enumerate(arrivals):
            assert torch.equal(files.submit(arrival).result()["x"], sent["x"] + step)


def test_bad_frames_are_named():
    model, history, time, _ = build()
    with pytest.raises(InputError, match="needs 2 frames, got 1"):
        model.rollout(history[:1], time, 1)
    history[0]["temperature"] = history[0]["temperature"][:, :2]
    with pytest.raises(InputError, match=r"temperature .* \(batch, 3, 19, 36\), got \(1, 2, 19"):
        model.rollout(history, time, 1)
    del history[0]["temperature"]
    with pytest.raises(InputError, match="lacks temperature"):
        model.rollout(history, time, 1)


def test_an_input_that_is_never_renewed_allows_one_step():
    blank = Checkpoint(CHECKPOINT.architecture, replace(TASK, targets=["temperature"]))
    model, history, time, _ = build(checkpoint=blank)
    assert list(next(model.rollout(history, time, 1))) == ["temperature"]
    with pytest.raises(InputError, match=r"one step only.*2m_temperature"):
        model.rollout(history, time, 2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda s: s.drop_sel(level=500), "stddev_by_level.nc lacks geopotential at 500 hPa"),
        (lambda s: s.assign(temperature=s["temperature"] * 0), "temperature .* must be positive"),
        (lambda s: s.drop_vars("temperature"), "stddev_by_level.nc lacks temperature; give"),
        (lambda s: s.drop_vars("land_sea_mask"), "lacks land_sea_mask; .* the value 1"),
    ],
)
def test_bad_statistics_are_named(change, named):
    statistics = Statistics(STATISTICS.mean, change(STATISTICS.stddev), STATISTICS.diffs_stddev)
    with pytest.raises(InputError, match=named):
        GraphCast(CHECKPOINT, statistics, Data(GOLDEN / "input.nc", TASK).domain)


@pytest.mark.parametrize(
    ("steps", "schedule"),
    [
        (0, Schedule()),
        (0, Schedule(cache=False)),
        (0, Schedule(chunks=8)),
        (1, Schedule()),
        (1, Schedule(chunks=4, recompute="grid")),
        (1, Schedule(chunks=4, recompute="grid", recompute_layers=2)),
        (3, Schedule(chunks=4, recompute="all", recompute_steps=True)),
    ],
    ids=str,
)
def test_the_memory_estimate_is_a_close_upper_bound(steps, schedule):
    grid, architecture = Grid.regular(4), Architecture(mesh_level=3, width=64, depth=4)
    statics = {
        name: torch.ones(1, 1, *grid.shape) for name in ("land_sea_mask", "geopotential_at_surface")
    }
    model = GraphCast(
        Checkpoint(architecture, TASK), STATISTICS, Domain(grid, statics), schedule=schedule
    )

    def frames(count):
        levels = model.layout.levels
        return [
            {n: torch.ones(1, levels[n], *grid.shape) for n in TASK.targets} for _ in range(count)
        ]

    def step():
        with torch.set_grad_enabled(steps > 0):
            if steps:
                model.loss(frames(2), "2022-01-01", frames(steps)).backward()
            else:
                assert sum(1 for _ in model.rollout(frames(2), "2022-01-01", 6)) == 6

    graphs = build_graphs(grid, architecture)
    work = Workload(architecture, TASK, model.layout, graphs, torch.float32, CPU, False, 1, steps)
    measured = extra_bytes(step, CPU) + sum(
        t.nbytes for t in (*model.parameters(), *model.buffers())
    )
    assert 1 < work.peak_bytes(schedule) / measured < 1.6


def test_the_schedules_that_a_gpu_gets_for_the_published_model():
    def rows(count):
        return torch.empty(count, device="meta")

    grid, task = Grid.regular(0.25), Task()
    edges = (Edges(*[rows(count)] * 3) for count in (1_618_818, 327_660, 3_114_720))
    graphs = Graphs(rows(721 * 1440), rows(40_962), *edges)
    layout = Layout(task, Domain(grid, dict.fromkeys(STATIC)))
    work = Workload(Architecture(), task, layout, graphs, torch.half, torch.device("cuda"), True)
    assert work.schedule_within(12) == Schedule(cache=False)  # the backend's ranges are enough
    assert work.schedule_within(8).chunks == 8  # four would fit, but for the allocator's gaps
    training = replace(work, training_steps=1)
    assert 0 < training.schedule_within(28).recompute_layers <= 8
    assert training.schedule_within(0.85 * 23.6).chunks <= 16  # the default on a 24 GB card
