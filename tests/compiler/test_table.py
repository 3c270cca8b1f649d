"""Each optimisation can be disabled, and each pass says what it did."""

import logging

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCE, WIDTH, check, compile_for_real, graph, rand, weight
from support.networks import Network

import meshfuse
from meshfuse.compiler.options import read_options
from meshfuse.compiler.table import PASSES


def names(backend):
    return {decision.rule for decision in backend.record.noted + backend.noted}


def without(*disabled):
    return FORCE | {"meshfuse.disable": list(disabled)}


def test_the_phases_are_in_order():
    phases = [each.phase.value for each in PASSES]
    assert phases == sorted(phases)


def test_the_later_passes_are_recorded_and_can_be_disabled():
    later = {"plans", "regions", "absorb_epilogues", "restore_mm", "unread_outputs"}
    network, arguments = Network(2, checkpoint=True), graph()
    assert later <= names(check(network, arguments))
    torch.compiler.reset()
    backend = check(network, arguments, without(*later))
    assert later.isdisjoint(names(backend))
    assert backend.calls("cublas_matmul")


@pytest.mark.parametrize("name", ["absorb_epilogues", "restore_mm", "unread_outputs"])
def test_no_pass_after_autograd_depends_on_another(name):
    assert name not in names(check(Network(), graph(), without(name)))


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.usefixtures("separate_layers")
def test_casts(disabled):
    def fn(x, *weights):
        with torch.autocast(DEVICE, torch.half):
            return sum(F.linear(x, w) for w in weights)

    arguments = [rand(4, WIDTH, grad=False), *(weight(WIDTH, WIDTH, grad=False) for _ in range(8))]
    backend = check(fn, arguments, {"meshfuse.disable": ["affine", *["casts"] * disabled]})
    assert bool(backend.calls("cast_each")) == ("casts" in names(backend)) != disabled


def test_a_workaround_cannot_be_disabled():
    with pytest.raises(ValueError, match="'write_back' mends a fault of PyTorch's"):
        read_options(None, without("write_back"))


def test_the_report_prints_later_passes_and_counts_only_rules():
    report = meshfuse.explain(Network(), graph(), options=FORCE)
    assert "reused an earlier index plan" in str(report)
    assert "plans" not in report.applied


def test_the_log_has_the_passes_after_autograd(caplog):
    def swap(u, v):
        old = u.clone()
        u.copy_(v)
        v.copy_(old)

    uncached = torch.compiler.config.patch(force_disable_caches=True)
    with caplog.at_level(logging.INFO, "meshfuse"), uncached:
        compile_for_real(swap)(rand(4, grad=False), rand(4, grad=False))
    assert "edited its inference graph" in caplog.text
    assert "write_back" in caplog.text
