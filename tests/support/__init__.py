"""What the tests share. Here: inputs, a quick backend, and the accuracy promise as an assertion.

Ranks and benchmark processes import this package too, so the compiler is imported only when used.
"""

import copy
import math
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import combinations

import pytest
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch.utils._pytree import tree_leaves

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORCE = {"meshfuse.force": True}
DTYPES = [
    pytest.param(torch.float32, id="float32"),
    pytest.param(torch.float16, id="float16"),
    pytest.param(torch.bfloat16, id="bfloat16", marks=pytest.mark.gpu),
]
slow = pytest.mark.skipif(
    os.environ.get("MESHFUSE_SLOW") != "1", reason="takes minutes; set MESHFUSE_SLOW=1"
)
ahead_of_time = pytest.mark.skipif(
    torch.__version__ < (2, 13), reason="older `aot_compile` takes no backend but PyTorch's own"
)
NODES, EDGES, WIDTH = 12, 40, 32


def rand(*shape, dtype=torch.float32, scale=1.0, grad=True, device=DEVICE):
    return (torch.randn(*shape) * scale).to(device, dtype).requires_grad_(grad)


def weight(outputs, inputs, **kwargs):
    return rand(outputs, inputs, scale=inputs**-0.5, **kwargs)


def index(size=NODES, count=EDGES, dtype=torch.int64, device=DEVICE):
    return torch.randint(size, (count,)).to(device, dtype)


def graph(nodes=NODES, edges=EDGES, width=WIDTH, device=DEVICE, **kwargs):
    """Node features, edge features, senders and receivers."""
    features = (rand(rows, width, device=device, **kwargs) for rows in (nodes, edges))
    return *features, index(nodes, edges, device=device), index(nodes, edges, device=device)


@contextmanager
def allowing_tf32(is_allowed=True):
    """For a GPU's matmuls. A CPU's, and those of Triton's interpreter, keep all of float32."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Traced:
    """The real pipeline down to Inductor's input, which is then run as it is: no code to build."""

    def __init__(self, options=FORCE, rules=True):
        from meshfuse.compiler.options import read_options
        from meshfuse.graph.decisions import Record

        self.rules = rules
        self.settings, _ = read_options(None, options)
        self.record = Record()
        self.rewritten, self.graphs = [], []
        self.noted = []  # what the passes after autograd did

    def __call__(self, module, inputs):
        from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
        from torch._dynamo.backends.common import aot_autograd
        from torch._inductor.decomposition import select_decomp_table

        from meshfuse import internals
        from meshfuse.compiler.pipeline import after_autograd, rewrite
        from meshfuse.passes.budget.choice import choose_saved

        def keep(graph, _inputs, kind):
            self.noted += after_autograd(graph, kind, self.settings).noted
            graph.graph.lint()
            self.graphs.append(graph)
            return make_boxed_func(graph.forward)

        record = copy.deepcopy(self.record)
        if self.rules:
            rewrite(module, self.settings, record)
        self.rewritten.append(module)
        compiler = aot_autograd(
            fw_compiler=partial(keep, kind="forward"),
            bw_compiler=partial(keep, kind="backward"),
            inference_compiler=partial(keep, kind="inference"),
            decompositions=select_decomp_table(),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )
        with internals.choosing_saved_values(choose_saved):
            compiled = compiler(module, inputs)
        self.record = record  # only now: AOTAutograd may have Dynamo start again
        return compiled

    @property
    def report(self):
        from meshfuse.diagnostics.report import Report

        return Report(self.record)

    @property
    def applied(self):
        return self.report.applied

    def reasons(self, rule):
        return " | ".join(d.reason for d in self.report.declined if d.rule == rule)

    def calls(self, name):
        """The nodes after autograd, forward and backward, that call the operator `name`."""
        nodes = (node for graph in self.graphs for node in graph.graph.nodes)
        return [n for n in nodes if n.op == "call_function" and f".{name}." in str(n.target)]


@contextmanager
def without_inductor():
    """The real backend, wrappers and all, builds no code. Yields a list of its rewritten graphs."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    def compile_unbuilt(module, inputs, _config, around):
        def edited(graph, _inputs, kind):
            with around(graph, kind):
                return make_boxed_func(graph.forward)

        given.append(module)
        return aot_autograd(
            fw_compiler=partial(edited, kind="forward"),
            bw_compiler=partial(edited, kind="backward"),
            inference_compiler=partial(edited, kind="inference"),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)

    given = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("meshfuse.internals.compile_with_inductor", compile_unbuilt)
        yield given


def wide_on_edges(backend, width, edges=EDGES):
    """The calls after autograd that make a tensor with a whole row for each edge."""
    made = (
        (node, value)
        for graph in backend.graphs
        for node in graph.graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", False)
        if isinstance(value := node.meta.get("val"), torch.Tensor)
    )
    return [node for node, t in made if edges in t.shape and t.numel() >= edges * width]


def _copy(value, wide):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(torch.float64) if wide else copy.deepcopy(value)
    if not isinstance(value, torch.Tensor):
        return value
    if wide and value.is_floating_point():
        return value.detach().to(torch.float64, copy=True).requires_grad_(value.requires_grad)
    return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)  # keeps the offset


def evaluate(fn, args, wrap=None, *, wide=False, context=nullcontext, seed=0):
    """Outputs, then the arguments as they are left, then gradients; all on copies."""
    fn, args = _copy(fn, wide), [_copy(arg, wide) for arg in args]
    with context():
        outputs = tree_leaves((wrap(fn) if wrap else fn)(*args))
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    leaves = tensors + (list(fn.parameters()) if isinstance(fn, torch.nn.Module) else [])
    leaves = [leaf for leaf in leaves if leaf.requires_grad and leaf.is_leaf]
    flowing = [output for output in outputs if output.requires_grad]
    grads = []
    if flowing:
        generator = torch.Generator().manual_seed(seed)
        # Whole sixteenths, which every dtype holds exactly.
        cotangents = [
            (torch.randn(o.shape, generator=generator) * 16).round().div(16).to(o) for o in flowing
        ]
        grads = torch.autograd.grad(flowing, leaves, cotangents, materialize_grads=True)
    return outputs, tensors, list(grads)


def error(result, exact):
    return float((result.detach().double() - exact.detach()).norm() / (exact.norm().item() or 1))


def assert_accurate(ours, eager, exact, eps):
    """Each error is at most twice eager's plus `eps`; small tensors are judged together."""
    pooled = []
    for position, (mine, theirs, truth) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), position
        errors = error(mine, truth), error(theirs, truth)
        if mine.numel() >= 1024:
            assert errors[0] <= 2 * errors[1] + eps, (position, errors)
        elif mine.numel():
            pooled.append(errors)
    if pooled:
        mine, theirs = (
            math.hypot(*side) / len(pooled) ** 0.5 for side in zip(*pooled, strict=True)
        )
        assert mine <= 2 * theirs + eps, pooled


def shared_gradients(grads):
    """The pairs that two leaves would both take as `.grad`: dense, overlapping and not one."""
    spans = {
        at: (grad.data_ptr(), grad.data_ptr() + grad.nbytes)
        for at, grad in enumerate(grads)
        if grad.numel() and is_dense(grad)
    }
    return {
        (a, b)
        for a, b in combinations(spans, 2)
        if spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1] and grads[a] is not grads[b]
    }


def assert_same(fn, args, wrap, *, context=nullcontext, eps=None):
    """`wrap(fn)` keeps the promise against eager `fn`: values, gradients, strides and writes."""
    exact = evaluate(fn, args, wide=True, context=context)
    eager = evaluate(fn, args, context=context)
    ours = evaluate(fn, args, wrap, context=context)
    for mine, theirs in zip(ours[0], eager[0], strict=True):
        assert mine.requires_grad == theirs.requires_grad
        assert mine.stride() == theirs.stride() or mine.numel() <= max(mine.shape, default=1)
    assert shared_gradients(ours[2]) <= shared_gradients(eager[2])
    if eps is None:
        floats = [t.dtype for t in tree_leaves(eager) if t.is_floating_point()]
        eps = max(1e-12, *(torch.finfo(dtype).eps for dtype in floats))
    for mine, theirs in zip(ours[1], eager[1], strict=True):
        torch.testing.assert_close(mine, theirs, rtol=100 * eps, atol=100 * eps)
    assert_accurate(*(run[0] + run[2] for run in (ours, eager, exact)), eps)


def check(fn, args, options=FORCE, *, dynamic=False, fullgraph=True, **kwargs):
    """Compile `fn` with the quick backend, assert the promise, and return the backend."""
    backend = Traced(options)
    compiler = {"backend": backend, "dynamic": dynamic, "fullgraph": fullgraph}
    assert_same(fn, args, lambda fn: torch.compile(fn, **compiler), **kwargs)
    return backend


def compile_for_real(fn, **kwargs):
    return torch.compile(fn, backend="meshfuse", **({"options": FORCE} | kwargs))


def run_python(*arguments, **environment):
    """A new Python process as a user would start it: without the interpreter."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
