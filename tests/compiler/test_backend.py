"""The whole backend, with Inductor generating code."""

import gc
import logging
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    FORCE,
    NODES,
    ahead_of_time,
    assert_same,
    check,
    compile_for_real,
    graph,
    index,
    rand,
    run_python,
    slow,
)
from support.networks import Network
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_leaves

import meshfuse
from meshfuse.kernels.runtime.call_sites import CallSite


@pytest.mark.parametrize("dtype", DTYPES)
def test_training(dtype):
    assert_same(Network(2, dtype), graph(dtype=dtype), compile_for_real)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    assert_same(Network(), graph(grad=False), compile_for_real, context=mode)


def test_checkpointing_under_autocast():
    def autocast():
        return torch.autocast(DEVICE, torch.half)

    assert_same(Network(2, checkpoint=True), graph(), compile_for_real, context=autocast, eps=1e-3)


def test_one_word_on_a_plain_cpu(plain_cpu, caplog):
    def one_word(model):
        model.compile(backend="meshfuse")
        return model

    with caplog.at_level(logging.INFO, "meshfuse"):
        assert_same(Network(device="cpu"), graph(100, 2000, device="cpu"), one_word)
    assert "projected 2 of 3 inputs" in caplog.text


@pytest.mark.parametrize(
    ("dynamic", "style"),
    [
        (None, {"sum": "mean"}),
        (True, {"checkpoint": True}),
        pytest.param(True, {"sum": "mean"}, marks=slow),
        pytest.param(None, {"checkpoint": True}, marks=slow),
    ],
    ids=str,
)
def test_a_new_mesh_size_does_not_recompile(dynamic, style):
    network = Network(**style)
    compiled = compile_for_real(network, dynamic=dynamic)
    for step, size in enumerate([(12, 40), (15, 77), (9, 200), (70, 50), (64, 64), (3, 128)]):
        arguments = graph(*size)
        settled = step > (0 if dynamic else 1)
        with torch.compiler.set_stance("fail_on_recompile") if settled else nullcontext():
            ours = compiled(*arguments)
        eager = network(*arguments)
        grads = [
            torch.autograd.grad(sum(o.sin().sum() for o in r), arguments[:2]) for r in (ours, eager)
        ]
        torch.testing.assert_close((ours, grads[0]), (eager, grads[1]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("kernels", "inside"),
    [
        pytest.param(True, True, id="kernels, in the graph"),
        pytest.param(False, False, id="plain, by the caller"),
        pytest.param(True, False, id="kernels, by the caller", marks=slow),
        pytest.param(False, True, id="plain, in the graph", marks=slow),
    ],
)
def test_inputs_may_be_overwritten_before_backward(kernels, inside, monkeypatch):
    """Eager keeps only concatenations of them. Inductor matters here: it removes clones."""
    if not kernels:
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    device = DEVICE if kernels else "cpu"
    network, (x, e, *indices) = Network(device=device), graph(grad=False, device=device)

    def update(x, e, new):
        x += new[0]
        e += new[1]
        return x.sin().sum() + e.sin().sum()

    def step(x, e):
        return update(x, e, network(x, e, *indices))

    compiled = compile_for_real(step if inside else network)
    ours = compiled if inside else lambda x, e: update(x, e, compiled(x, e, *indices))
    grads = [
        torch.autograd.grad(f(x.clone(), e.clone()), [*network.parameters()]) for f in (ours, step)
    ]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_graph_breaks():
    def fn(network, x, e, senders, receivers):
        x, e = network(x, e, senders, receivers)
        torch._dynamo.graph_break()
        return network(x, e, receivers, senders)

    backend = check(fn, (Network(), *graph()), fullgraph=False)
    assert len(backend.rewritten) == backend.applied["split_linear"] == 2


def test_new_weights_and_new_edges_are_used():
    network, arguments = Network(), graph()
    compiled = compile_for_real(network)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.01)
    changes = [
        optimiser.step,
        lambda: network.load_state_dict(Network().state_dict()),
        lambda: network.steps[0].edge[0].weight.data.mul_(-1),
        lambda: arguments[2].data.copy_(index()),
        lambda: arguments[3].copy_(index()),
    ]
    for change in changes:
        before = compiled(*arguments)[0]
        before.square().sum().backward()
        change()
        after = compiled(*arguments)[0]
        assert not torch.allclose(after, before, atol=1e-2)
        torch.testing.assert_close(after, network(*arguments)[0], rtol=1e-4, atol=1e-4)


def test_inductor_does_not_print_the_whole_graph_behind_a_new_operator(caplog, monkeypatch):
    """That takes exponential time: anemoi's processor would never finish compiling."""
    from torch._inductor import graph as inductor

    @torch.library.custom_op("meshfuse_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def fn(x):
        for _ in range(6):
            x = x @ x
        return doubled(x)

    doubled.register_fake(torch.empty_like)
    monkeypatch.setattr(inductor.log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, inductor.log.name)
    with torch.compiler.config.patch(force_disable_caches=True):
        compile_for_real(fn)(torch.eye(4, device=DEVICE))
    [message] = {text for text in caplog.messages if "implicit fallback" in text}
    assert len(message) < 200


def test_reduce_overhead(monkeypatch):
    monkeypatch.setattr("meshfuse.passes.profit.MIN_BYTES", 0)
    counters.clear()
    network = Network(2)
    assert meshfuse.explain(network, graph(), options={"triton.cudagraphs": True}).applied["norm"]
    compiled = torch.compile(network, backend="meshfuse", mode="reduce-overhead")
    for _ in range(4):  # warm up, record, and replay with other edges
        arguments = graph()
        results = []
        for fn in (compiled, network):
            outputs = fn(*arguments)
            grads = torch.autograd.grad(sum(o.sin().sum() for o in outputs), arguments[:2])
            results.append([result.detach().clone() for result in (*outputs, *grads)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    if DEVICE == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "plain"])
@pytest.mark.parametrize(("spelling", "wraps"), [("getitem", True), ("index_select", False)])
def test_an_index_out_of_range_raises_on_the_cpu(kernels, spelling, wraps, monkeypatch):
    if not kernels:
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    network = Network(device="cpu", gather=spelling, sum="scatter_add").requires_grad_(False)
    compiled = compile_for_real(network)
    x, e, good, _ = graph(device="cpu", grad=False)
    for bad in (-1, NODES, -NODES - 1):
        spoilt = good.clone()
        spoilt[7] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            compiled(x, e, good, spoilt)
        if wraps and bad == -1:
            torch.testing.assert_close(compiled(x, e, spoilt, good), network(x, e, spoilt, good))
        else:
            with pytest.raises(IndexError, match=f"index {bad} is out of range"):
                compiled(x, e, spoilt, good)


def test_distributed_data_parallel(tmp_path):
    finished = run_python(Path(__file__).with_name("data_parallel.py"), tmp_path / "rendezvous")
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"meshfuse.disable": ["nrom"]}, "unknown rule 'nrom'.* norm"),
        ({"meshfuse.disable": "norm"}, "list of rule names, got 'norm'"),
        ({"meshfuse.force": "yes"}, "True or False, got 'yes'"),
        ({"meshfuse.froce": True}, "unknown option 'meshfuse.froce'"),
        ({"max_autotuna": True}, "max_autotuna"),
    ],
)
def test_bad_options_are_named(options, named):
    with pytest.raises(BackendCompilerFailed, match=named):
        torch.compile(torch.sin, backend="meshfuse", options=options)(rand(2))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=named):
        meshfuse.explain(torch.sin, (rand(2),), options=options)


@pytest.mark.parametrize("everywhere", [False, True])
def test_the_cpp_wrapper_gives_way_to_our_operators(everywhere, caplog):
    options = FORCE if everywhere else FORCE | {"cpp_wrapper": True}
    with inductor_config.patch(cpp_wrapper=everywhere):
        assert_same(Network(), graph(), lambda network: compile_for_real(network, options=options))
    assert "cpp_wrapper is off" in caplog.text


def test_the_fx_wrapper_is_switched_off(caplog):
    options = FORCE | {"fx_wrapper": True}
    assert_same(Network(), graph(), lambda network: compile_for_real(network, options=options))
    assert "fx_wrapper is off" in caplog.text


def test_inductors_options_reach_it():
    seen = []
    options = FORCE | {"post_grad_custom_post_pass": seen.append}
    compile_for_real(lambda x: x.sin(), options=options)(rand(2, grad=False))
    assert seen


@pytest.mark.parametrize("installed", [True, False])
def test_the_name_is_registered(installed):
    hide = "import importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints();"
    program = (
        f"{'' if installed else hide}import torch, meshfuse; torch.compile(abs, backend='meshfuse')"
    )
    finished = run_python("-c", program)
    assert finished.returncode == 0, finished.stderr


@ahead_of_time
def test_compiling_ahead_of_time():
    def program(x):
        return x.sin()

    x = rand(5, 8)
    compiled = compile_for_real(program, fullgraph=True).aot_compile(((x,), {}))
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), (x.cos(),))


STORED = """
import sys, torch, meshfuse

def program(x, rows):
    return torch.nn.functional.layer_norm(x, (32,))[rows].sin()

x, rows = torch.randn(2, 6, 32, device=sys.argv[3], requires_grad=True), torch.tensor([1, 0, 1])
if sys.argv[1] == "save":
    options = {"meshfuse.force": True}
    compiled = torch.compile(program, backend="meshfuse", fullgraph=True, options=options)
    compiled.aot_compile(((x, rows), {})).save_compiled_function(sys.argv[2])
else:
    with open(sys.argv[2], "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    grads = (torch.autograd.grad(run(x, rows).sum(), x) for run in (loaded, program))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert hasattr(torch.ops.meshfuse, "norm_forward")
"""


@ahead_of_time
def test_another_process_loads_what_was_compiled_ahead_of_time(tmp_path):
    (script := tmp_path / "stored.py").write_text(STORED)
    interpreter = {"TRITON_INTERPRET": "1"} if DEVICE == "cpu" else {}
    for step in ("save", "load"):
        done = run_python(script, step, tmp_path / "program.bin", DEVICE, **interpreter)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{}, FORCE], ids=["default", "forced"])
def test_retain_graph_after_an_ordinary_step(options):
    """Stock saves only inputs here. We also save a checked index, or a plan."""

    def fn(x, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, x[senders])

    x, _, *edges = graph()
    compiled = compile_for_real(fn, options=options)
    compiled(x, *edges).sum().backward()
    results = [f(x, *edges).square().sum() for f in (compiled, fn)]
    for retain in (True, False):
        ours, eager = (torch.autograd.grad(y, x, retain_graph=retain) for y in results)
        torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("dynamic", [False, True])
def test_call_sites_get_the_buffers_of_their_arguments_where_sizes_are_fixed(dynamic, monkeypatch):
    def run(site, buffers, *arguments):
        views = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
        memory = [[t.untyped_storage().data_ptr() for t in each] for each in (buffers, views)]
        agreements.append(memory[0] == memory[1])
        return right(site, buffers, *arguments)

    agreements, right, network = [], CallSite.run, Network(1)
    monkeypatch.setattr(CallSite, "run", run)
    compiled = torch.compile(network, backend="meshfuse", options=FORCE, dynamic=dynamic)
    for _ in range(3):  # on a GPU, the later calls are played
        arguments, results = graph(), []
        for fn in (compiled, network):
            outputs = fn(*arguments)
            grads = torch.autograd.grad(sum(o.sin().sum() for o in outputs), arguments[:2])
            results.append([*outputs, *grads])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert all(agreements)
    assert bool(agreements) != dynamic


def test_full_collections_wait_for_the_compiler_even_if_it_fails(monkeypatch):
    def fail(*_):
        during.append(gc.get_threshold())
        raise ZeroDivisionError

    before, during = gc.get_threshold(), []
    monkeypatch.setattr("meshfuse.internals.compile_with_inductor", fail)
    with pytest.raises(BackendCompilerFailed):
        compile_for_real(lambda x: x.sin())(rand(3))
    assert during[0][2] > before[2]
    assert gc.get_threshold() == before
