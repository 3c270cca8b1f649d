from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import EDGES, WIDTH, Traced, assert_same, check, compile_for_real, graph, rand, weight
from support.networks import Network
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)


@pytest.mark.parametrize(("steps", "dynamic"), [(3, False), (2, True)])
def test_backward_recomputes_one_region_at_a_time(steps, dynamic):
    backend = check(Network(steps, checkpoint=True), graph(), dynamic=dynamic)
    names = [str(node.target) for node in backend.graphs[1].graph.nodes]
    order = "".join(name.split("norm_")[1][0] for name in names if "meshfuse.norm_" in name)
    assert order == "ffbb" * steps
    assert not backend.calls("region_mark")


def layer(x, w):
    return F.linear(x, w).relu()


def chain(x, w, region=layer, **settings):
    hidden = checkpoint(region, x, w, use_reentrant=False, **settings)
    return hidden, checkpoint(layer, hidden, w, use_reentrant=False)


def arguments():
    return rand(2, EDGES, WIDTH), weight(WIDTH, WIDTH)


def test_a_result_that_is_also_returned():
    assert not check(chain, arguments()).calls("region_mark")
    assert_same(chain, arguments(), compile_for_real)


def test_a_policy_that_saves_everything():
    saving = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    assert check(lambda x, w: chain(x, w, context_fn=saving), arguments()).applied["affine"] == 2


def test_results_that_share_memory_go_on_sharing_it():
    def two(x, w):
        hidden = F.silu(F.linear(x, w))
        return hidden, hidden[0]

    def fn(x, w):
        whole, part = checkpoint(two, x, w, use_reentrant=False)
        with torch.no_grad():
            part.zero_()
        return whole * 2

    assert check(fn, arguments()).applied["affine"] == 1


@pytest.mark.parametrize("again", [layer, partial(checkpoint, layer, use_reentrant=False)])
def test_equal_results_are_tensors_of_their_own(again):
    def fn(x, w):
        return checkpoint(layer, x, w, use_reentrant=False), again(x, w)

    first, second = torch.compile(fn, backend=Traced())(*arguments())
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("part", [0, (..., slice(4))], ids=["rows", "columns"])
def test_a_write_to_the_result_inside_its_region(part):
    def masked(x, w):
        hidden = F.layer_norm(F.linear(x, w), (WIDTH,))
        hidden[part] = 0
        return hidden

    assert check(lambda x, w: chain(x, w, masked), arguments()).applied["norm"] == 1
