"""Compile, with no GPU, every kernel that a training step launches; print what each one uses.

Run as a script with a compute capability, since a process with the interpreter on cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
import triton
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

from meshfuse.bench import boundaries
from meshfuse.bench.networks.parts import mlp
from meshfuse.compiler.pipeline import rewrite
from meshfuse.graph.decisions import Record
from meshfuse.kernels.attention import plan as mask_plans
from meshfuse.kernels.attention.backward import attend_backward
from meshfuse.kernels.attention.forward import attend as attend_listed
from meshfuse.kernels.attention.tiles import Arithmetic
from meshfuse.kernels.graph import last_writer, plan, ranges, segments, sort
from meshfuse.kernels.joins import Joins
from meshfuse.kernels.matmul import (
    activation_backward,
    epilogue,
    shared_input_linears,
    strided,
    ungathered,
)
from meshfuse.kernels.norm import backward, forward
from meshfuse.kernels.runtime.launch import has_gluon
from meshfuse.ops.layer import MAX_DEPTH
from meshfuse.passes import checks
from meshfuse.passes.context import Settings
from meshfuse.passes.fuse.dense_layers import rule as dense_rule
from meshfuse.passes.simplify.elements import rule

ROWS, SEGMENTS = 256, 64


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_only(kernel, grid):
    """Stands in for `kernel[grid]`, so that the options are those of a real launch."""
    return lambda *arguments, **options: print_facts(
        kernel, arguments, kernel.warmup(*arguments, grid=grid, **options)
    )


def fetched_layouts(compiled):
    """`lookahead` reads a vector at once, so a thread has to hold just that of each row."""
    text = compiled.asm["ttgir"]
    found = set(re.findall(r"ld\.shared\.v4.*-> tensor<\d+x(\d)x\w+, (#\w+)>", text))
    return [(size, re.search(rf"{name} = (.*?), warpsPerCTA", text)[1]) for size, name in found]


def print_facts(kernel, tensors, compiled):
    ptx = compiled.asm["ptx"]
    facts = {
        "kernel": compiled.name,
        "half": any(getattr(t, "dtype", None) in (torch.half, torch.bfloat16) for t in tensors),
        "sums": "sums" in kernel.arg_names and tensors[kernel.arg_names.index("sums")] is not None,
        "spilled": spilled_bytes(compiled),
        "shared": compiled.metadata.shared,
        "tensor_memory": getattr(compiled.metadata, "tmem_size", 0) or 0,
        "fused": compiled.metadata.enable_fp_fusion,
        "loads": sorted({re.sub(r"\.L\d::\w+", "", s) for s in re.findall(r"ld\.global\S*", ptx)}),
        "instructions": sorted(
            set(re.findall(r"\b(?:wgmma|tcgen05\.mma|mma)\.|st\.global\.v4", ptx))
        ),
        "fetched": fetched_layouts(compiled),
        "asserts": "__assertfail" in ptx,
        "float_atomics": re.findall(r"\b(?:atom|red)\.\S*\.b?f\d+", ptx),
    }
    print(json.dumps(facts))


def launch_all(dtype, width, activation):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    edges, nodes, square, row = (empty(n, width) for n in (ROWS, SEGMENTS, width, 1))
    index, order = empty(ROWS, dtype=torch.int32), empty(ROWS, dtype=torch.int32)
    items, statistics = empty(72, 4, dtype=torch.int32), empty(ROWS, 2, dtype=torch.float32)
    sums = list(empty(3, width))

    plan.flat_index(order, index, SEGMENTS, 1, True)
    plan.work_items(sort.sort(index, SEGMENTS), order, items)
    segments.segment_sum(edges, [segments.Sum(order, items, nodes)], True)
    both = [segments.Sum(order, items, empty(2, SEGMENTS, width))] * 2
    segments.segment_sum(empty(2, ROWS, width), both, False)
    fused = {"weight": row, "bias": row, "residual": edges, "order": order, "items": items}
    forward.norm(forward.Outputs(edges, None, nodes, statistics, None), edges, 1e-5, True, **fused)
    outputs = forward.Outputs(edges, edges, None, None, edges)
    forward.norm(outputs, edges, 1e-5, True, addend=edges, weight=row, residual=edges)
    grads = {"weight": row, "grad_out": edges, "grad_sums": nodes, "index": index}
    wanted = backward.Gradients(edges, None, edges, *sums)
    backward.norm_backward(wanted, edges, statistics, True, **grads)
    normalised = ranges.Rows(edges, weight=row, bias=row, eps=1e-5, centre=True)
    ranges.range_sum(normalised, 0, 128, items, nodes, segments.allocate_partials(edges), False)
    if width > MAX_DEPTH:
        return
    for marks in (items, empty(SEGMENTS, dtype=torch.bool)):
        ungathered.leave_out_ungathered(square, nodes, nodes, marks, SEGMENTS, square)
    gathered = {"bias": row, "addends": [nodes, nodes], "indices": [index, index]}
    epilogue.epilogue_matmul(
        [edges], [square], edges, activation=activation, side=edges, **gathered
    )
    epilogue.epilogue_matmul([edges] * 3, [square.T] * 3, edges, bias=row, addends=[edges])
    saved = {"saved": edges, "side": edges, "column_sums": sums[0]}
    epilogue.epilogue_matmul([edges], [square.T], edges, activation=activation, **saved)


def launch_tma():
    """For the other chips these go to the plain kernel."""
    edges, square, row = (torch.empty(n, 512, dtype=torch.half) for n in (1 << 15, 512, 1))
    epilogue.epilogue_matmul([edges], [square], edges, activation="gelu", side=edges, bias=row)
    epilogue.epilogue_matmul([edges] * 2, [square] * 2, edges, activation="silu", bias=row)
    saved = {"saved": edges, "column_sums": row[0]}
    epilogue.epilogue_matmul([edges], [square.T], edges, activation="silu", **saved)
    tall, odd = torch.empty(1 << 17, 512, dtype=torch.half), torch.empty(1 << 17, 227).half()
    epilogue.epilogue_matmul([tall], [square[:227]], odd, activation="gelu", bias=row)


def launch_panel():
    from meshfuse.kernels.matmul import panel, panel_norm

    panel.multiprocessors = lambda device: 4  # one team; a CPU counts as one, which is too few
    edges, square, row = (torch.empty(n, 512, dtype=torch.half) for n in (2000, 512, 1))
    table, index = torch.empty(9, 512), torch.empty(2000, dtype=torch.int32)
    run = partial(epilogue.epilogue_matmul, [edges], out=edges, activation="silu", side=edges)
    run([square], bias=row, addends=[table] * 2, indices=[index] * 2)
    run([square.T], saved=edges, column_sums=row[0])
    outputs = forward.Outputs(edges, None, None, torch.empty(2000, 2), edges)
    panel_norm.panel_norm(outputs, edges, square, row, row, row, edges, 1e-5, True)


def launch_dense_layers():
    def empty(*shape):
        return torch.empty(shape, dtype=torch.half)

    weights, biases = [empty(512, 512)] * 3, [empty(512)] * 3
    shared_input_linears.shared_input_linears(empty(4, 512), weights, biases, [empty(4, 512)] * 3)
    epilogue.epilogue_matmul([empty(40, 512)], weights[:1], empty(40, 512), activation="gelu")
    odd = empty(1024, 227)
    epilogue.epilogue_matmul(
        [empty(1024, 512)], [empty(227, 512)], odd, activation="silu", side=odd
    )
    epilogue.epilogue_matmul(
        [empty(1024, 512)], [empty(20_001, 512)], empty(1024, 20_001), activation="gelu"
    )
    last_writer.last_writer([torch.empty(9, dtype=torch.int64)], torch.empty(9, dtype=torch.int64))
    pieces = [torch.empty(5, 3, dtype=torch.float64), torch.empty(5, 3, dtype=torch.int32)]
    Joins([([piece], 1, piece) for piece in pieces])(pieces)
    activation_backward.activation_backward(weights[0], weights[0], "gelu", weights[0], biases[0])
    matrix = [(256, 1024, 0, 256), (256, 0, 1024, 1), (128, 1, 1, 0)]
    batch = [(8, 128, 128, 65536), (4, 262144, 262144, 524288)]
    strided.strided_matmul(*weights, matrix, batch[:1], batch[1:], 0.5, torch.empty(()))


def launch_plain_norm(dtype, count, width, after_add=False):
    x, row = (torch.empty(n, width, dtype=dtype) for n in (count, 1))
    x = x[::2] if after_add else x  # with a stride of its own
    statistics, added = torch.empty(count, 2), x if after_add else None
    outputs = forward.Outputs(x, None, None, statistics, added)
    forward.norm(outputs, x, 1e-5, True, addend=added, weight=row, bias=row)
    wanted = backward.Gradients(x, None, None, row[0], row[0], row[0] if after_add else None)
    backward.norm_backward(wanted, x, statistics, True, weight=row, grad_out=x, grad_pre=added)


def reduce(rows, receivers, how):
    zeros = rows.new_zeros(SEGMENTS, *rows.shape[1:])
    return zeros.index_reduce(0, receivers, rows, how, include_self=False)


def attend(scores, values, receivers):
    weights = (scores - reduce(scores.detach(), receivers, "amax")[receivers]).exp()
    totals = weights.new_zeros(SEGMENTS, weights.shape[1]).index_add(0, receivers, weights)
    rows = values * (weights / totals[receivers])[..., None]
    return rows.new_zeros(SEGMENTS, *rows.shape[1:]).index_add(0, receivers, rows)


def attention(q, k, v, e, senders, receivers):
    return attend((q[receivers] * (k[senders] + e)).sum(-1) / 8, v[senders] + e, receivers)


def gat_v2(q, k, v, e, senders, receivers):
    scores = (F.leaky_relu(q[receivers] + k[senders] + e, 0.2) * v[0]).sum(-1)
    return attend(scores, k[senders], receivers)


def pna(q, k, v, e, senders, receivers):
    rows = q[receivers] + k[senders] + e
    mean, least, most = (reduce(rows, receivers, how) for how in ("mean", "amin", "amax"))
    return torch.cat([mean, least, most, reduce(rows * rows, receivers, "mean")], -1)


def launch_messages(layer, dtype, heads, size, depth):
    """Only the rule makes row programs, so this takes a training step. No kernel really runs."""

    def backend(module, _):
        rewrite(module, Settings(force=True), record := Record())
        assert "messages" in [decision.rule for decision in record.applied], record.declined
        return module

    def step(q, k, v, features, weight, index):
        return layer(q, k, v, F.linear(features, weight).view(-1, heads, size), *index)

    shapes = *[(SEGMENTS, heads, size)] * 3, (ROWS, depth), (heads * size, depth)
    tensors = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=False)
    compiled(*tensors, torch.zeros(2, ROWS, dtype=torch.int64)).sum().backward()


def launch_edge_mlp():
    """MeshGraphNet's edge update: forward, the norm's backward, and a stage for each layer."""

    def backend(module, _):
        rewrite(module, Settings(force=True), record := Record())
        assert "dense_layers" in [decision.rule for decision in record.applied], record.declined
        return module

    def step(x, e, index):
        return e + layers(torch.cat([e, x[index[0]], x[index[1]]], -1))

    layers = mlp([384, 128, 128, 128], torch.nn.ReLU, norm=True).bfloat16()
    x, e = (torch.zeros(n, 128, dtype=torch.bfloat16, requires_grad=True) for n in (SEGMENTS, ROWS))
    torch.compiler.reset()
    out = torch.compile(step, backend=backend)(x, e, torch.zeros(2, ROWS, dtype=torch.int64))
    out.backward(torch.ones_like(out))


def launch_elements(dtype):
    """Only the rule makes their programs. No kernel really runs."""

    def backend(module, _):
        rewrite(module, Settings(force=True), record := Record())
        assert "elements" in [decision.rule for decision in record.applied], record.declined
        return module

    def narrowed(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    arguments = tree_map(narrowed, boundaries.arguments(300, 1, "cpu"))
    torch.compiler.reset()
    torch.compile(boundaries.right_hand_side, backend=backend, dynamic=False)(*arguments)


def launch_attention(dtype, size, parts):
    """By hand, since a plan would wait for its kernels' results."""
    q, k, v, grad, *grads = (torch.empty(1, 2, 70, size, dtype=dtype) for _ in range(7))
    words, order, counts = (
        torch.empty(1, *s, dtype=torch.int32) for s in [(70, 3), (1, 70), (1, 2)]
    )
    listed, bits = (torch.empty(1, 1, 2, 128, dtype=t) for t in (torch.int32, torch.int64))
    plan, saved = (order, counts, listed, bits), (torch.empty(q.shape), torch.empty(q.shape[:3]))
    mask_plans.summarise(words)
    mask_plans.transpose(words, 70)
    unions, is_wanted = mask_plans.unite(words, order[0])[0], torch.tensor(True)
    mask_plans.list_keys(words, order[0], unions, order, is_wanted, 70, plan[1:])
    mask_plans.as_bias(words, 70, dtype)
    how = Arithmetic(0.1, parts, is_added=bool(parts), is_spelled_out=not parts)
    attend_listed((q, k, v), plan, order, how, saved)
    attend_backward((q, k, v), grad, saved, (plan, plan), order, how, grads)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentCard())
    triton.JITFunction.__getitem__ = compile_only
    triton.knobs.language.default_fp_fusion = False  # as from Triton 3.10
    launch_all(torch.bfloat16, 512, "silu")
    launch_all(torch.float16, 72, "gelu")
    launch_all(torch.float32, 32, "relu")
    launch_all(torch.bfloat16, 256, "gelu_tanh")
    launch_all(torch.bfloat16, 2048, None)
    checks.why_no_kernels = lambda device, dtype: None  # the tensors stand for those of a GPU
    launch_messages(attention, torch.bfloat16, 16, 64, 11)
    launch_messages(gat_v2, torch.float16, 4, 32, 4)
    launch_messages(pna, torch.float32, 1, 128, 4)
    rule.why_no_kernels = dense_rule.why_no_kernels = checks.why_no_kernels
    if sys.argv[1] == "90":  # elsewhere these rules do not apply
        launch_elements(torch.float64)
        launch_edge_mlp()
    launch_attention(torch.bfloat16, 128, 2)
    launch_attention(torch.float32, 24, 0)
    launch_tma()
    launch_dense_layers()
    launch_plain_norm(torch.bfloat16, 3, 64)  # few rows
    launch_plain_norm(torch.float16, 3, 8192)
    launch_plain_norm(torch.float16, 800, 4096)
    launch_plain_norm(torch.float16, ROWS, 10000)  # the widest that registers hold
    launch_plain_norm(torch.bfloat16, ROWS, 12288)
    launch_plain_norm(torch.float32, ROWS, 10240)
    launch_plain_norm(torch.float32, ROWS, 4096, after_add=True)
    launch_plain_norm(torch.bfloat16, 4, 100_000, after_add=True)
    if has_gluon():
        launch_panel()
