import pytest
import torch
from support import DEVICE, Traced, graph
from support.networks import Network

from meshfuse.compiler.precompile import launches_of
from meshfuse.kernels.runtime import launch
from meshfuse.ops.registration import LAUNCHERS


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rehearsal_finds_the_launches_of_the_real_call(dynamic):
    model, arguments = Network().to(DEVICE), graph()
    compiled = torch.compile(model, backend=(backend := Traced()), dynamic=dynamic)
    with torch.no_grad():
        compiled(*arguments)
        expected = launches_of([n for n in backend.graphs[0].graph.nodes if n.target in LAUNCHERS])
        if DEVICE == "cuda":
            assert all(compile_one() for compile_one in expected.values())
            return  # a second call would be replayed
        with launch.rehearsing() as found:
            compiled(*arguments)
    assert len(expected) >= 5
    assert expected.keys() == found.keys()
