"""Operators that draw random numbers."""

import pytest
import torch
from support import Traced, slow
from support.onnx.graphs import assert_matches, parse, save

from meshfuse.onnx import ModelError, load


@pytest.mark.parametrize(
    ("node", "dtype", "mean", "deviation"),
    [
        ("RandomNormalLike(x)", torch.float32, 0, 1),
        ("RandomNormalLike<mean=2.0, scale=3.0, dtype=11>(x)", torch.float64, 2, 3),
        ("RandomNormal<mean=-1.0, shape=[100, 200], seed=1.0>()", torch.float32, -1, 1),
        ("RandomUniformLike<low=1.0, high=4.0>(x)", torch.float32, 2.5, 0.75**0.5),
        ("RandomUniform<shape=[100, 200], dtype=11>()", torch.float64, 0.5, 12**-0.5),
    ],
)
def test_the_distribution(tmp_path, node, dtype, mean, deviation):
    model = load(save(tmp_path, parse(f"(float[N, 200] x) => (float[] y) {{ y = {node} }}")))
    [y] = model(torch.zeros(100, 200))
    assert (y.dtype, y.shape) == (dtype, (100, 200))
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=deviation / 30)


def test_each_node_and_each_call_draws_anew(tmp_path):
    body = "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"
    model = load(save(tmp_path, parse(f"(float[N] x) => (float[] y) {{ {body} }}")))
    compiled = torch.compile(model, backend=Traced(), fullgraph=True, dynamic=True)
    [first], [second] = (compiled(torch.zeros(50)) for _ in range(2))
    assert first.all()
    assert (first != second).all()


def test_a_shape_past_the_limit_is_refused(tmp_path):
    text = "() => (float[] y) { y = RandomNormal<shape=[1000000, 1000000]>() }"
    with pytest.raises(ModelError, match="limit of 16 GiB"):
        load(save(tmp_path, parse(text)))


@slow
def test_piper_speaks_as_under_the_runtime():
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = load(path := hf_hub_download("rhasspy/piper-voices", voice))
    phonemes = torch.randint(1, 100, (1, 21)), torch.tensor([21])
    # The scales are those of the sound's noise, of the durations and of the durations' noise.
    quiet, noisy = torch.tensor([0.0, 1, 0]), torch.tensor([0.667, 1, 0])
    assert_matches(model, path, [*phonemes, quiet], 1e-3)
    with torch.no_grad():
        assert not torch.equal(model(*phonemes, noisy)[0], model(*phonemes, noisy)[0])
