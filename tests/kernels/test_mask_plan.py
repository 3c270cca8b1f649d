import pytest
import torch
from support import DEVICE

from meshfuse.kernels.attention.plan import transpose
from meshfuse.ops.mask_plan import mask_plan


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (32, 64), (300, 530)])
def test_the_transposed_words_are_those_of_the_transposed_mask(queries, keys):
    mask = torch.rand(1, 2, queries, keys, device=DEVICE) < 0.5
    words, expected = (mask_plan(each, None, [], 0.0, False)[0][0] for each in (mask, mask.mT))
    assert torch.equal(transpose(words, keys), expected)
