"""What a case's own process does before and during its turn."""

import os
from dataclasses import replace

import pytest
import torch
from support import DEVICE, rand
from torch._dynamo.utils import counters
from torch._inductor.runtime.benchmarking import benchmarker

from meshfuse import internals
from meshfuse.bench import cold, memory, report
from meshfuse.bench.comparing import beside_stock
from meshfuse.bench.harness import Outcome
from meshfuse.bench.job import Job, Release
from meshfuse.bench.models import Convolution
from meshfuse.bench.processors import Workload
from meshfuse.bench.scheduler import Permit


class Granting(list):
    """A connection that grants every permit, and keeps the messages."""

    send = list.append

    def recv(self):
        return None


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def test_a_case_compiles_before_its_turn_and_is_checked_and_profiled(plain_cpu):
    class Watched(Job):
        def prepare(self, *arguments):
            seconds = super().prepare(*arguments)
            compiled.update(counters["stats"])
            return seconds

    compiled, job = {}, Watched(wants_profile=True)
    result = Workload("", 16, 1, 1, Convolution, device=DEVICE, dtype=torch.float32).measure(job)
    assert result.accurate
    assert compiled == counters["stats"]
    assert result.figures["stock"]["compile_seconds"] > 0
    for variant in ("ours", "stock"):
        times = [kernel.milliseconds for kernel in job.kernels[variant]]
        assert times == sorted(times, reverse=True)
        assert times[0] > 0
    printed = "\n".join(report.lines("small", Outcome(result, kernels=job.kernels)))
    assert f"{result.figures['speedup']:.2f}x" in printed
    assert job.kernels["stock"][0].name[:20] in printed


def test_compiling_runs_nothing_and_covers_the_backward_graph():
    def function(x, calls):
        calls += 1
        return x.sin()

    def lowered():
        return sum(counters["inductor"][f"fxgraph_cache_{how}"] for how in ("hit", "miss"))

    x, calls, compiled = rand(8), torch.zeros(8, device=DEVICE), torch.compile(function)
    before = lowered()
    with internals.eager_backward_compilation():
        internals.compile_without_running(lambda: compiled(x, calls))
    assert (lowered() - before, calls[0]) == (2, 0)
    compiled(x, calls).sum().backward()
    assert (lowered() - before, calls[0]) == (2, 1)
    torch.testing.assert_close(x.grad, x.cos())


def test_inductor_times_its_kernels_under_a_permit(monkeypatch):
    job = Job(at_once=2, connection=(messages := Granting()))
    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", lambda *_: messages.append("timing"))
    job.prepare({"stock": lambda: benchmarker.benchmark_gpu(None)})
    tuning = [Permit.AUTOTUNING, "timing", Release(Permit.AUTOTUNING)]
    assert messages == [*tuning, Permit.STEP, *tuning, Release(Permit.STEP), Permit.TURN]
    assert "benchmark_gpu" not in vars(benchmarker)


def test_a_step_that_is_short_of_memory_runs_again_alone():
    def step():
        if Permit.LARGE_STEP not in messages:
            raise RuntimeError("wrapped") from torch.OutOfMemoryError()
        return "done"

    job = Job(at_once=2, connection=(messages := Granting()))
    assert job.when_memory_allows(step) == "done"
    large = Permit.LARGE_STEP
    assert messages == [Permit.STEP, Release(Permit.STEP), large, Release(large)]


def test_another_error_is_not_tried_again():
    job = Job(at_once=2, connection=(messages := Granting()))
    with pytest.raises(RuntimeError, match="must match"):
        job.when_memory_allows(lambda: rand(2) + rand(3))
    assert messages == [Permit.STEP, Release(Permit.STEP)]


def test_parked_tensors_hold_no_memory_and_come_back(monkeypatch):
    monkeypatch.setattr(memory, "_WORTH_MOVING", 1024)
    large, small = rand(64, 64), rand(4)
    tensors = [large, large.detach()[1:].T, small]
    expected = [tensor.detach().clone() for tensor in tensors]
    with memory.parked(tensors):
        sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
    assert sizes == [0, 0, 16]
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("reference", [torch.float64, torch.float32])
def test_an_autocast_step_is_checked_against_true_float32(uncompiled, reference):
    def function(x):
        tried.add(x.dtype)
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError("too large")
        return x @ x

    tried = set()
    with torch.autocast(DEVICE, torch.bfloat16):
        result = beside_stock(Job(), function, (rand(32, 32),), reference=reference)
    assert tried == {torch.float32, reference}
    assert result.accurate
    assert result.figures["eager"]["error"] > 1e-3
    assert "float32" in result.figures["reference"]


def test_a_case_without_room_for_its_reference_asks_to_run_alone(uncompiled):
    def function(x):
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError("too large")
        return x * x

    with pytest.raises(torch.OutOfMemoryError):
        beside_stock(Job(at_once=2), function, (rand(4),))
    assert beside_stock(Job(), function, (rand(4),)).accurate is None


def test_a_peer_is_timed_and_gets_its_own_error(uncompiled):
    result = beside_stock(Job(), torch.exp, (rand(2048),), peers={"other": lambda x: 1.5 * x.exp()})
    assert result.accurate
    assert result.figures["other"]["error"] == pytest.approx(0.5)
    ratio = result.figures["other"]["milliseconds"] / result.figures["meshfuse"]["milliseconds"]
    assert result.cells["over other"] == f"{ratio:.2f}x"


def test_a_cold_compile_has_a_cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    theirs = cold.with_empty_caches(os.getenv, "TORCHINDUCTOR_CACHE_DIR")
    assert theirs != os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path)
    assert not os.path.exists(theirs)


def test_a_cold_compile_times_each_backend(monkeypatch):
    backends, small = [], Workload("", 16, 1, 0, device=DEVICE)
    monkeypatch.setattr(cold, "with_empty_caches", lambda function, *given: function(*given))
    monkeypatch.setattr(torch, "compile", lambda f, backend=None: backends.append(backend) or f)
    for workload in (small, replace(small, training=False)):
        figures = cold.measure(workload, Job()).figures
        assert min(figures["stock_seconds"], figures["meshfuse_seconds"]) > 0
    assert list(filter(None, backends)) == ["inductor", "meshfuse"] * 2
    assert "skipped" in cold.measure(small, Job({"max_autotune": True})).figures
