"""Every registered operator, through `torch.library.opcheck`."""

import json

import pytest
import torch
from support import DEVICE, EDGES, NODES, WIDTH, check, index, rand, weight

import meshfuse.compiler.backend  # noqa: F401  (registers them all)
from meshfuse import internals
from meshfuse.kernels.runtime.launch import rehearsing
from meshfuse.ops.ranges import Program, Step
from meshfuse.ops.registration import LAUNCHERS

ops = torch.ops.meshfuse
F32 = torch.float32


def plan():
    return list(ops.index_plan(index(), NODES, [], [], False))


def edges(grad=False):
    return rand(EDGES, WIDTH, grad=grad)


def nodes(grad=False):
    return rand(NODES, WIDTH, grad=grad)


def square(grad=False):
    return weight(WIDTH, WIDTH, grad=grad)


def vector(grad=False):
    return rand(WIDTH, grad=grad)


def mlp():
    weights, biases = [square(True), square(True)], [vector(True), None]
    gathered = [nodes(True)], plan()
    return (
        [edges(True)],
        weights,
        biases,
        ["silu", "identity"],
        *gathered,
        [EDGES, WIDTH],
        F32,
        True,
    )


def norm():
    operands = edges(True), edges(True), 1, vector(True), vector(True), 1e-5, True, 0, edges(True)
    return *operands, F32, plan(), [NODES, WIDTH], F32, False, True


def sum_in_ranges():
    product = Step("aten.mm", [{"value": 0}, {"value": 1}], [0])
    program = Program([product], [{"value": 2}], False, WIDTH, "float32", 64)
    return *plan()[1:], NODES, program.text(), [], [edges()], [square()]


def norm_forward():
    operands = edges(), vector(), None, edges(), *plan()[1:]
    return edges(), F32, torch.half, F32, F32, F32, *operands, 1, 1e-5, True, NODES, False, False, 1


def norm_backward():
    grads = edges(), nodes(), plan()[0], edges()
    return edges(), *[F32, torch.half] * 3, *grads, rand(EDGES, 2, grad=False), vector(), True, 1, 1


def element_blocks():
    q, matrix = rand(2, 257, 6, grad=False), rand(6, 6, grad=False)
    backend = check(lambda q, d: torch.stack([q[0] * q[1], q[0] + q[1]]) @ d, (q, matrix))
    [call] = backend.calls("element_blocks")
    return [
        torch.randn(each.meta["val"].shape, device=q.device) for each in call.args[0]
    ], call.args[1]


def mask():
    return (rand(1, 1, NODES, EDGES, grad=False) > 1).contiguous()


def mask_plan():
    return ops.mask_plan(mask(), None, [], 1.0, True)


def attention(grad=False):
    return [rand(1, 1, rows, 16, grad=grad) for rows in (NODES, EDGES, EDGES)]


def attention_forward():
    return *attention(), None, mask_plan(), 0.25, F32, 0, EDGES, True, False


def attention_backward():
    out, log_totals = ops.attention_forward(*(given := attention_forward()))
    return torch.randn_like(out), out, log_totals, *given


def messages():
    """The operator takes a program that only the rule makes, so this is taken from a graph."""
    x, senders, receivers = nodes(True), index(), index()
    backend = check(
        lambda x, s, r: torch.zeros_like(x).index_add(0, r, x[s]), (x, senders, receivers)
    )
    [call] = backend.rewritten[0].graph.find_nodes(op="call_function", target=ops.messages.default)
    return call.args[0], [x], [], plan() + plan(), [NODES, NODES], []


def walk_segments():
    stage = json.loads(messages()[0])[0][0][0][0]  # the schedule's first launch in forward
    return plan()[2], plan()[1], stage, [nodes()[None]], plan()[:1], 1, NODES


def dense_layers():
    x, weight = rand(EDGES, WIDTH, dtype=torch.half), rand(WIDTH, WIDTH, dtype=torch.half)
    backend = check(lambda x, w: (x @ w.T / 8).tanh(), (x, weight))
    graph = backend.rewritten[0].graph
    [call] = graph.find_nodes(op="call_function", target=ops.dense_layers.default)
    return call.args[0], [weight, x], [], [], [], EDGES


def row_tiles():
    recipe, (weight, x), *_ = dense_layers()
    stage = json.loads(recipe)[0][0][0][0]  # forward's only launch
    return [x.detach()[None], weight.detach()[None]], stage, [], None, 1, EDGES


def head_matmuls():
    return (
        rand(2, WIDTH // 2, 4, grad=False),
        nodes(),
        rand(NODES, 8, grad=False),
        nodes(),
        True,
        True,
    )


ARGUMENTS = {
    "messages": messages,
    "walk_segments": walk_segments,
    "dense_layers": dense_layers,
    "row_tiles": row_tiles,
    "head_matmuls": head_matmuls,
    "checked_index": lambda: (index(device="cpu"), NODES, False),
    "flat_index": lambda: (index(), NODES, 2, 3, True),
    "sort_index": lambda: (plan()[0], NODES),
    "index_plan": lambda: (index(), NODES, [2], [], True),
    "sum_by_both": lambda: (edges(), *([each] * 2 for each in (*plan()[1:], NODES))),
    "without_ungathered": lambda: (square(), nodes(), nodes(), plan()[2], NODES),
    "sum_segments": lambda: (edges(), *plan()[1:], NODES, True, torch.half),
    "planned_sum": lambda: (edges(True), plan(), [NODES, WIDTH], 0, 1, True),
    "planned_gather": lambda: (nodes(True), plan(), [EDGES, WIDTH], 0, 1),
    "segment_index": lambda: (index(EDGES, NODES).sort().values, EDGES, False, False),
    "reference_sum": lambda: (edges(True), index(), 0, NODES, True, True),
    "sum_by_index": lambda: (edges(True), index(), NODES),
    "matmul_forward": lambda: (
        *([edges()], [square()], vector(), [nodes()], plan()[:1]),
        *("gelu", F32, True),
    ),
    "matmul_backward": lambda: (edges(), square(), edges(), "silu", True, True),
    "matmul_norm": lambda: (
        *(edges(), square(), F32, torch.half, None, F32, F32),
        *(vector(), vector(), vector(), edges(), 1e-5, True),
    ),
    "cublas_matmul": lambda: (edges(), square(), vector()),
    "cublas_activation": lambda: (edges(), square(), vector(), "relu"),
    "activation_backward": lambda: (edges(), edges(), "gelu", True),
    "functional_affine": lambda: (edges(True), square(True), vector(True), "silu"),
    "shared_input_matmuls": lambda: (edges(), [square(), square()], [vector(), vector()]),
    "shared_input_linears": lambda: (edges(True), [square(True), square(True)], [], F32),
    "strided_matmul": lambda: (edges(), nodes(), "ek,nk->en", "ne", 0.5, None, True, []),
    "contraction": lambda: (
        *(edges(True), nodes(True), "ek,nk->en", "ne", F32),
        *(0.5, [rand(1, grad=False)], [], True, [], []),
    ),
    "short_contraction": lambda: (edges(True), vector(True), "ek,k->e", "e", F32),
    "thin_linear": lambda: (rand(EDGES, 3), weight(WIDTH, 3), vector(True), F32),
    "open_linear": lambda: (edges(), square(), vector()),
    "opaque_cat": lambda: ([edges(), nodes()], 0),
    "cat_in_place": lambda: ([edges(), nodes()], 0),
    "opaque_split": lambda: (edges(), [WIDTH - 5, 5], 1),
    "join": lambda: ([edges(True), nodes(True)], 0),
    "cut": lambda: (edges(True), [EDGES - 5, 5], 0),
    "stack_fields": lambda: ([edges(True), edges(True)], 0),
    "copy_in_order": lambda: (nodes(True), 0, index(), edges(True)),
    # An index that names every target.
    "last_writers": lambda: (torch.arange(EDGES, device=DEVICE) % NODES, NODES),
    "cast_each": lambda: ([square(), vector()], torch.half),
    "region_mark": lambda: (edges(),),
    "region_result": lambda: (edges(True),),
    "opaque_copy": lambda: (edges(), torch.half),
    "strided_copy": lambda: (edges()[2:, None, ::2].expand(-1, 3, -1),),
    "one_tensor": lambda: (edges()[2:],),
    "tracked_view": lambda: ((base := edges())[2:], base),
    "columns": lambda: (square(True), [WIDTH - 5, 5]),
    "snapshot": lambda: (edges(True), F32),
    "gathered_rows": lambda: (index(), NODES),
    "project": lambda: (nodes(True), square(True), ops.gathered_rows(index(), NODES), 0),
    "sum_terms": lambda: ([edges(True)], [edges(True)], [square(True)], vector(True), F32),
    "difference_tables": lambda: (nodes(True), square()),
    "repeated_zeros": lambda: (square(), EDGES, WIDTH),
    "float32_matmul": lambda: (edges().half(), square().half()),
    "write_back_": lambda: ([edges(), nodes()], [edges(), nodes()], [vector()]),
    "mlp": mlp,
    "element_blocks": element_blocks,
    "slot_writers": lambda: ([index(), index()], NODES, True),
    "mask_plan": lambda: (mask(), None, [], 1.0, True),
    "list_mask": lambda: (mask_plan()[0], EDGES, None, None, 1.0),
    "list_transposed": lambda: (mask_plan()[0], EDGES, torch.tensor(True)),
    "moderate_bias": lambda: (edges(),),
    "masked_attention": lambda: (*attention(True), [], None, mask_plan(), 0.25, F32, 0, True, ""),
    "attention_forward": attention_forward,
    "attention_backward": attention_backward,
    "norm_forward": norm_forward,
    "norm_backward": norm_backward,
    "norm": norm,
    "sum_in_ranges": sum_in_ranges,
    "functional_norm": lambda: (edges(True), [WIDTH], vector(True), vector(True), 1e-5, True),
}
# Only ever added to graphs that autograd has traced. It refuses to trace a view that is not ATen's.
LATE_VIEWS = ("one_tensor", "tracked_view")
REGISTERED = sorted(
    name.removeprefix("meshfuse::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("meshfuse::")
)


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(name):
    checks = {"test_utils": ("test_schema", "test_faketensor")} if name in LATE_VIEWS else {}
    outcomes = torch.library.opcheck(getattr(ops, name).default, ARGUMENTS[name](), **checks)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [n for n in REGISTERED if getattr(ops, n).default in LAUNCHERS])
def test_a_launcher_runs_without_memory(name):
    """As it has to when a graph's kernels are compiled ahead of the first call, on a GPU."""
    arguments = internals.map_tensors(lambda t: t.detach().to("meta"), ARGUMENTS[name]())
    with rehearsing() as launches:
        LAUNCHERS[getattr(ops, name).default](*arguments)
    assert launches
