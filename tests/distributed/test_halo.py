import re

import pytest
import torch
from support.distributed import programs
from support.distributed.ranks import on_ranks
from support.pages import blocks
from torch._inductor.utils import run_and_get_code

from meshfuse import dg, explain
from meshfuse.bench.simulation import simulated
from meshfuse.dg.lattice import PeriodicBox


@pytest.mark.parametrize(("size", "compiled"), [(1, False), (4, False), (3, True)])
def test_values_and_gradients_with_a_rank_that_owns_nothing(size, compiled):
    on_ranks(size, programs.message_passing, 30, compiled)


def test_the_documented_code_on_two_ranks():
    on_ranks(2, programs.documented, *blocks("docs/distributed.md", "python"))


@pytest.mark.gpu
def test_nccl():
    on_ranks(1, programs.to_itself)


def test_the_interior_is_computed_while_the_halo_travels(plain_cpu):
    with simulated(1, 4) as world:
        space = dg.Discretisation(PeriodicBox([6, 6]), 2, dg.Wave(), world=world)
        rate = torch.compile(space.rate, backend="meshfuse", fullgraph=True)
        _, [code] = run_and_get_code(rate, space.points.new_ones(3, 18, 6), None)
    calls = re.findall(
        r"^ +(?:\w+ = )?(?:[\w.]+\.)?(all_to_all|wait_tensor|mm|addmm|(?:cpp|triton)_\w*fused)",
        code[code.index("def call") :],
        re.MULTILINE,
    )
    start, wait = calls.index("all_to_all"), calls.index("wait_tensor")
    assert len(calls[:start]) == 1, calls  # the kernel that gathers what is sent
    assert calls[start:wait].count("mm") >= 1, calls
    assert any("fused" in call for call in calls[start:wait]), calls
    assert sum(call.endswith("mm") for call in calls[wait:]) == 1, calls  # the lift


def test_the_graph_does_not_grow_with_the_neighbours():
    calls = []
    for ranks in (2, 27):
        with simulated(1, ranks) as world:
            space = dg.Discretisation(PeriodicBox([6] * 3), 1, dg.Wave(), world=world)
            state = space.points.new_ones(4, *space.points.shape[1:])
            calls.append(explain(space.rate, (state, None)).nodes_before)
    assert calls[0] == calls[1]


def test_fsdp2_matches_one_rank():
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    on_ranks(2, programs.fully_sharded, **interpreter)
