"""The same numbers as DeepMind's implementation."""

from itertools import product

import numpy as np
import pytest
import torch
from support import DEVICE, Traced, slow
from support.graphcast.variants import variant_input
from support.graphcast.weather import (
    GOLDEN,
    STATISTICS,
    TOLERANCE,
    as_dataset,
    build,
    deviation,
    gradient_errors,
)

from meshfuse.graphcast import Architecture, Checkpoint, Data, GraphCast, Schedule, Task
from meshfuse.graphcast.training.samples import Samples
from meshfuse.graphcast.variables import SOLAR

EXPECTED = dict(np.load(GOLDEN / "loss_and_grads.npz"))
SCHEDULES = [
    Schedule(),
    Schedule(recompute="grid", cache=False),
    Schedule(chunks=5, recompute_layers=1),
    Schedule(chunks=3, recompute="all", recompute_steps=True),
]


def assert_forecast(model, history, time, truth):
    with torch.no_grad():
        assert deviation(as_dataset(list(model.rollout(history, time, 3, truth)))) < TOLERANCE


def assert_training(model, history, time, truth, suffix=""):
    model.zero_grad()
    loss = model.loss(history, time, truth)
    loss.backward()
    assert loss.item() == pytest.approx(EXPECTED[f"loss{suffix}"], rel=1e-5)
    errors = gradient_errors(model, EXPECTED, f"grad{suffix}")
    assert len(errors) == (16 if suffix else len(list(model.parameters())))
    assert errors.max() < TOLERANCE


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_eager(schedule):
    model, history, time, truth = build(schedule=schedule)
    assert_forecast(model, history, time, truth)
    assert_training(model, history, time, truth[:1])
    assert_training(model, history, time, truth, "_3step")


@slow
def test_compiled(plain_cpu):
    model, history, time, truth = build()
    model.compile(backend="meshfuse", fullgraph=True, options={"meshfuse.force": True})
    assert_forecast(model, history, time, truth)
    assert_training(model, history, time, truth[:1])


def test_a_small_model_built_by_inductor_forecasts_as_eager(plain_cpu):
    task = Task(inputs=("temperature", SOLAR), targets=("temperature",), forcings=(), levels=(500,))
    blank = Checkpoint(Architecture(mesh_level=1, width=16, depth=1), task)
    model, history, time, truth = build(checkpoint=blank)

    @torch.no_grad()
    def change():
        [frame] = model.rollout(history, time, 1, truth)
        return frame["temperature"].cpu() - history[-1]["temperature"]

    expected = change()
    model.compile(backend="meshfuse", fullgraph=True, options={"meshfuse.force": True})
    assert (change() - expected).norm() < TOLERANCE * expected.norm()


def test_compiled_in_chunks_with_three_steps(plain_cpu):
    model, *sample = build(schedule=Schedule(chunks=4, recompute="grid", recompute_steps=True))
    model.compile(backend=(backend := Traced()))
    assert_training(model, *sample, "_3step")
    # With gradients and without: an encoder, three steps and a decoder, whatever the chunks. And
    # an encoder for the first step, whose input needs no gradient.
    assert backend.applied["split_linear"] == 2 * (1 + 3 + 1) + 1


def test_through_the_kernels():
    model, history, time, truth = build()
    model.compile(backend=(backend := Traced()), fullgraph=True)
    assert_training(model, history, time, truth[:1])
    assert backend.applied["segment_sum"] == 5
    assert not backend.calls("index_put")


def test_a_rollout_compiles_once(plain_cpu):
    model, history, time, truth = build()
    model.compile(backend=(backend := Traced()), fullgraph=True)
    with torch.no_grad():
        frames = list(model.rollout(history, time, 5, truth))  # the sun is stored for three steps
    assert deviation(as_dataset(frames[:3])) < TOLERANCE
    assert len(backend.rewritten) == 1


def test_the_computed_sun_gives_the_same_forecast(golden):
    assert_forecast(*build(golden.drop_vars("toa_incident_solar_radiation")))


def test_the_stacked_input_and_each_variables_loss():
    model, history, time, truth = build()
    seen = []
    model.network.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    [prediction] = model.rollout(history, time, 1, truth)
    stacked = np.load(GOLDEN / "graph.npz")["stacked_inputs_step1"]
    np.testing.assert_allclose(seen[0][0].cpu(), stacked, atol=1e-5)
    _, terms = model.criterion()(prediction, {n: v.to(DEVICE) for n, v in truth[0].items()})
    for name, term in terms.items():
        assert term.item() == pytest.approx(EXPECTED[f"loss_per_variable:{name}"], rel=1e-5)


def test_bfloat16_is_as_near_as_theirs():
    model, history, time, truth = build(dtype=torch.bfloat16)
    with torch.no_grad():
        assert 1e-4 < deviation(as_dataset(list(model.rollout(history, time, 3, truth)))) < 0.02


def with_neutral(statistics, *names):
    """The reference does not normalise a variable that its statistics lack."""
    parts = {"mean": 0.0, "stddev": 1.0, "diffs_stddev": 1.0}
    neutral = (getattr(statistics, k).assign(dict.fromkeys(names, v)) for k, v in parts.items())
    return type(statistics)(*neutral)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *product(["operational", "custom", "one_frame"], ["whole", "in chunks"]),
        *product(["operational", "custom"], ["compiled"]),
        pytest.param("one_frame", "compiled", marks=slow),
    ],
)
def test_other_configurations(name, how, golden, plain_cpu):
    path = GOLDEN / "variants" / f"{name}.npz"
    checkpoint, expected = Checkpoint.load(path), dict(np.load(path))
    data = Data(variant_input(name, golden), checkpoint.task)
    model = GraphCast(
        checkpoint,
        with_neutral(STATISTICS, "Ozone", "Soil", "lakes"),
        data.domain,
        schedule=Schedule(chunks=3 if how == "in chunks" else 1),
    )
    if how == "compiled":
        model.compile(backend=Traced(), fullgraph=True)
    samples = Samples(data, 2, None, "the test")
    firsts = [samples.windows.index((m, data.first_start(m))) for m in range(data.members)]
    history, time, truth = samples.read(firsts)

    loss = model.to(DEVICE).loss(history, time, truth)
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], rel=1e-5)
    assert gradient_errors(model, expected).max() < TOLERANCE
    with torch.no_grad():
        *_, last = model.rollout(history, time, 2, truth)
    for variable, spread in model.normalisation.spreads().items():
        if variable in last:
            ours = last[variable][..., ::2, ::3]
            theirs = torch.tensor(expected[f"prediction:{variable}"]).to(ours).view_as(ours)
            assert ((ours - theirs) / spread).abs().max() < TOLERANCE, variable
