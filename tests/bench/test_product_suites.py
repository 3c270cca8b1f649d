"""The suites' own code, at a size that any device runs."""

import pytest
import torch
from support import DEVICE

from meshfuse.bench import contest, products, transformer
from meshfuse.bench.job import Job

pytestmark = pytest.mark.usefixtures("no_code_to_build")


@pytest.mark.parametrize("training", [False, True])
def test_cases_are_measured_checked_and_summed_up(training):
    results = [
        products.layer((8, 30, 13), "silu", training, DEVICE, Job()),
        products.scores((2, 16, 3, 16), products.PERMUTES[1], training, DEVICE, Job()),
        products.mixture((4, 5, 6), DEVICE, Job())
        if training
        else products.slices(1, 40, DEVICE, Job()),
    ]
    assert all(result.accurate for result in results)
    assert results[0].figures["fused"]
    assert ("bare" in results[0].figures["milliseconds"]) != training
    speeds = [result.figures["speedup"] for result in results]
    assert contest.geometric_mean(results).figures["worst"] == min(speeds)


def test_generation_is_timed_and_its_tokens_compared():
    pytest.importorskip("transformers")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 50}
    tokens = {"pad_token_id": 0, "decoder_start_token_id": 0}
    result = transformer.generate(sizes | tokens, 2, DEVICE, torch.float32, Job())
    assert result.figures["tokens_as_eager"] == [1, 1]
