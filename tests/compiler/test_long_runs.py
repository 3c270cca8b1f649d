"""What only shows over many steps, or beside other processes and streams."""

import copy
import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support import DEVICE, Traced, compile_for_real, graph, run_python, slow
from support.networks import Network

import meshfuse

ON_A_GPU = DEVICE == "cuda"
ONE_STEP = f"""
import sys, torch, meshfuse
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support.networks import Network
from support import compile_for_real, graph
network, mesh = Network(), graph()
torch.testing.assert_close(compile_for_real(network)(*mesh), network(*mesh), rtol=1e-4, atol=1e-4)
"""


def compiled(network):
    return compile_for_real(network) if ON_A_GPU else torch.compile(network, backend=Traced())


def test_training_in_bfloat16_follows_eagers_curve(plain_cpu):
    first, mesh = Network(2), graph(100, 600, grad=False)
    with torch.no_grad():
        target = Network(2)(*mesh)[0]

    def curve(wrap):
        network, losses = copy.deepcopy(first), []
        optimiser, forward = torch.optim.AdamW(network.parameters(), 1e-3), wrap(network)
        for _ in range(200):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = (forward(*mesh)[0] - target).square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    eager, ours = curve(lambda network: network), curve(compiled)
    assert eager[-1] < eager[0] / 10
    torch.testing.assert_close(
        ours.view(-1, 10).mean(1), eager.view(-1, 10).mean(1), rtol=0.05, atol=0
    )


def held_bytes():
    gc.collect()
    if ON_A_GPU:
        return torch.cuda.memory_allocated()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


def test_a_thousand_meshes_neither_recompile_nor_leak(plain_cpu):
    forward, held = compiled(Network()), []
    for step in range(1000):
        mesh = graph(40 + step * 7 % 90, 200 + step * 13 % 1100)
        with torch.compiler.set_stance("fail_on_recompile") if step > 1 else nullcontext():
            sum(output.sum() for output in forward(*mesh)).backward()
        del mesh
        if step in (100, 999):
            held.append(held_bytes())
    assert held[1] <= held[0]


def test_what_a_function_in_the_graph_holds_is_freed():
    def rewrite_once():
        held = Network()

        @torch.compiler.allow_in_graph
        def doubled(x):
            return x * 2 if held.training else x

        meshfuse.explain(lambda x: doubled(x) + 1, [torch.ones(3)])
        return weakref.ref(held)

    reference = rewrite_once()
    torch.compiler.reset()
    gc.collect()
    gc.collect()  # of what the first one's finalisers let go
    assert reference() is None


@pytest.mark.gpu
def test_a_second_stream():
    network, mesh = Network(), graph(5000, 40_000)
    forward, stream = compile_for_real(network), torch.cuda.Stream()
    expected = forward(*mesh)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on the first stream would overtake the copies
        ours = forward(*(tensor.clone() for tensor in mesh))
    stream.synchronize()
    assert all(map(torch.equal, ours, expected))


@slow
def test_two_processes_share_a_cache_and_its_damage_is_survived(tmp_path, monkeypatch, plain_cpu):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    both = [subprocess.Popen([sys.executable, "-c", ONE_STEP]) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    for folder in ("aotautograd", "fxgraph"):
        for path in filter(Path.is_file, (tmp_path / folder).rglob("*")):
            path.write_bytes(path.read_bytes()[:100])
    finished = run_python("-c", ONE_STEP)
    assert finished.returncode == 0, finished.stderr


@slow
@pytest.mark.skipif(ON_A_GPU, reason="PyTorch itself needs Triton there")
def test_without_triton():
    finished = run_python("-c", "import sys; sys.modules['triton'] = None" + ONE_STEP)
    assert finished.returncode == 0, finished.stderr


def test_importing_is_quick_and_changes_no_setting():
    finished = run_python(
        "-c",
        """
import sys, time, torch
def settings():
    return torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(), \\
        torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()
before, began = settings(), time.process_time()
import meshfuse
assert settings() == before
from importlib import metadata
if metadata.entry_points(group="torch_dynamo_backends", name="meshfuse"):
    assert time.process_time() - began < 0.3
    assert not {"torch._dynamo", "triton"} & sys.modules.keys()
""",
    )
    assert finished.returncode == 0, finished.stderr
