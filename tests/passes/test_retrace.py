"""The rule `gradients`: a graph that takes a gradient inside gets the other rules."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCE, WIDTH, Traced, check, graph, rand, weight
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse import internals


@pytest.fixture(autouse=True)
def gradients_are_captured():
    with internals.tracing_autograd():
        yield


def energy(x, e, senders, receivers, w):
    message = x[senders] * F.linear(e, w).tanh()
    return torch.zeros_like(x).index_add(0, receivers, message).tanh().sum()


def slope(total, x, create_graph=True):
    return torch.autograd.grad(total, x, create_graph=create_graph)[0]


def by_autograd(x, *others):
    total = energy(x, *others)
    return total, slope(total, x)


def arguments():
    return [*graph(), weight(WIDTH, WIDTH)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn", [by_autograd, lambda *given: torch.func.grad(energy)(*given)], ids=["autograd", "func"]
)
def test_the_gradient_of_a_message_is_fused_as_a_message(fn, dynamic):
    backend = check(fn, arguments(), dynamic=dynamic)
    assert backend.applied["gradients"] == 1
    assert backend.applied["messages"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_float32_rows_that_the_gradient_reads_too_are_left_to_inductor(dtype):
    args = [*graph(dtype=dtype), weight(WIDTH, WIDTH, dtype=dtype)]
    backend = check(by_autograd, args, {} if DEVICE == "cpu" else FORCE)
    is_left = dtype == torch.float32 and DEVICE == "cpu"  # a GPU finds these sizes too small
    assert ("fewer bytes" in backend.reasons("messages")) == is_left
    assert backend.applied.get("messages", 0) == (0 if is_left else 2)


def stopped(x, w):
    with torch.no_grad():
        scale = (x @ w).exp()
    return slope(((x @ w).sigmoid() * scale * x.exp().detach()).sum(), x)


def written(x, w):
    hidden = (x @ w).tanh_() * 2
    hidden[:, 1:].mul_(x[:, 1:])
    return slope(hidden.exp_().sum(), x)


def laplacian(x, w):
    return slope(slope((x @ w).tanh().sum(), x)[:, 0].sum(), x)


PROGRAMS = {
    "saved results": lambda x, w: slope((x @ w).exp().sqrt().softmax(-1).square().sum(), x),
    "no_grad and detach": stopped,
    "writes": written,
    "twice": laplacian,
    "no create_graph": lambda x, w: slope((x @ w).tanh().sum(), x, False) * w[0],
    "norm": lambda x, w: slope(F.layer_norm(F.silu(x @ w), [4], w[0]).sin().sum(), x),
    "our norm": lambda x, w: slope(meshfuse.ops.layer_norm(x @ w, [4], w[0]).sin().sum(), x),
    "constant": lambda x, w: slope(
        (x @ w * torch.tensor([1, 2, 3, 4], device=DEVICE)).sin().sum(), x
    ),
    "jacrev": lambda x, w: torch.vmap(torch.func.jacrev(lambda row: (row @ w).tanh()))(x),
    "hessian": lambda x, w: torch.vmap(torch.func.hessian(lambda row: (row @ w).tanh().sum()))(x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_second_derivatives_are_eagers(name):
    assert check(PROGRAMS[name], [rand(5, 4), weight(4, 4)]).applied["gradients"] >= 1


def test_without_gradients_outside():
    backend = check(torch.func.grad(energy), arguments(), context=torch.no_grad)
    assert backend.applied["messages"] == 2


def test_a_region_without_autocast_stays_in_float32():
    def fn(x, w):
        with torch.autocast(DEVICE, enabled=False):
            exact = (x @ w).sin()
            exact = exact, slope(exact.sum(), x)
        return exact, slope((x @ w).tanh().sum(), x)

    x, w = rand(5, 4), weight(4, 4)
    with torch.autocast(DEVICE, torch.half):
        ours, eager = torch.compile(fn, backend=(backend := Traced()))(x, w), fn(x, w)
        assert torch.is_autocast_enabled(DEVICE)
    assert backend.applied["gradients"] == 2
    torch.testing.assert_close(ours[0], eager[0])
    torch.testing.assert_close(ours[1], eager[1], rtol=1e-2, atol=1e-2)


def test_the_report_has_the_lines_of_the_calls_that_were_derived():
    report = meshfuse.explain(by_autograd, arguments(), options=FORCE)
    first = energy.__code__.co_firstlineno
    lines = [line for line in str(report).splitlines() if line.startswith("messages")]
    assert {line.split(".py:")[1].split()[0] for line in lines} == {str(first + 1), str(first + 2)}


class Doubled(torch.autograd.Function):
    """Its backward is not its forward's derivative, so a trace of the forward would be wrong."""

    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, grad):
        return 2 * grad


@torch.compiler.allow_in_graph
def doubled(x):
    return Doubled.apply(x)


@torch.library.custom_op("retrace_test::doubled", mutates_args=())
def doubled_operator(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


doubled_operator.register_fake(torch.empty_like)
doubled_operator.register_autograd(lambda _context, grad: 2 * grad)


def test_a_custom_operator_keeps_its_backward():
    backend = check(lambda x: slope(doubled_operator(x).sin().sum(), x), [rand(5, 4)])
    assert backend.applied["gradients"] == 1


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (doubled, "autograd.Function"),
        (lambda x: x[x[:, 0] > 0], "depends on data"),
    ],
)
def test_near_misses(inner, reason):
    backend = check(lambda x: slope(inner(x).sin().sum(), x), [rand(5, 4)])
    assert reason in backend.reasons("gradients")
    assert "takes a gradient inside" in backend.reasons("any")


def test_a_checkpoint_beside_the_gradient_is_declined():
    def fn(x):
        return checkpoint(torch.sin, slope(x.sin().sum(), x), use_reentrant=False)

    assert "higher-order operator" in check(fn, [rand(5, 4)]).reasons("gradients")


def test_it_can_be_disabled():
    backend = check(by_autograd, arguments(), FORCE | {"meshfuse.disable": ["gradients"]})
    assert not backend.applied
