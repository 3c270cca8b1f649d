"""PyTorch's disk caches are used wherever they are right."""

import uuid

import pytest
import torch
import torch.nn.functional as F
from support import WIDTH, compile_for_real, evaluate, graph, rand
from support.networks import Network
from torch._dynamo.utils import counters


def hits_of(run):
    torch.compiler.reset()
    counters.clear()
    run()
    return counters["aot_autograd"]["autograd_cache_hit"]


def test_a_second_compilation_hits_the_cache_unless_our_source_changed(monkeypatch):
    network, arguments = Network(), graph()
    hits, first = [], f"source {torch.seed()}"  # or it would find code from an older checkout
    for source in (first, first, f"edited {first}"):
        monkeypatch.setattr("meshfuse.compiler.caches._source_hash", lambda source=source: source)
        hits.append(hits_of(lambda: evaluate(network, arguments, compile_for_real)))
    assert hits[1:] == [1, 0]


def test_a_later_pass_can_be_disabled_when_its_work_is_in_the_cache():
    def run(*disabled):
        return compile_for_real(lambda x: x * 2, options={"meshfuse.disable": disabled})(x)

    x, source = rand(8, grad=False), str(uuid.uuid4())
    with torch.compiler.config.patch(cache_key_tag=source):
        assert [hits_of(run), hits_of(run), hits_of(lambda: run("ranges"))] == [0, 1, 0]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, eps: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps),
        lambda x, eps: F.layer_norm(x, [WIDTH], eps=eps),
        F.leaky_relu,
        torch.ops.aten.mul.Scalar,
    ],
    ids=["spelled-out norm", "norm", "no rule", "overload"],
)
def test_a_float_that_is_compiled_in_and_also_a_variable_does_not_go_stale(use):
    def program(x, number):
        return use(x, 2 * number) + x * number

    compiled, x = compile_for_real(program), rand(8, WIDTH, grad=False)
    for number in (0.1, 0.5, 2.0):
        torch.testing.assert_close(compiled(x, number), program(x, number))


def test_a_float_times_a_ratio_of_sizes_does_not_go_stale():
    def program(x, number):
        return x * (number * (x.shape[0] / x.shape[1])) + x * number

    compiled, x = compile_for_real(program, dynamic=True), rand(8, WIDTH, grad=False)
    for number in (0.1, 0.5):
        torch.testing.assert_close(compiled(x, number), program(x, number))


def test_a_float_that_stays_a_variable_is_cached():
    def program(x, number):
        return (1 - number) * x + x / number

    def run(number):
        result = compile_for_real(program, dynamic=True)(x, number)
        torch.testing.assert_close(result, program(x, number))

    x = rand(8, WIDTH, grad=False)
    run(0.1)
    assert hits_of(lambda: run(0.7)) == 1


def test_a_backward_that_is_compiled_later_is_keyed_by_our_source_too(monkeypatch):
    x = rand(8, WIDTH)
    for source in (uuid.uuid4(), uuid.uuid4()):
        monkeypatch.setattr("meshfuse.compiler.caches._source_hash", lambda source=source: source)
        hits_of(lambda: compile_for_real(lambda x: x.sin())(x).sum().backward())
    assert counters["inductor"]["fxgraph_cache_miss"] == 2
