"""`create_graph=True` through a compiled graph gives eager's derivatives, or a clear error."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCE, compile_for_real, graph, rand, weight, without_inductor
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse import internals
from meshfuse.compiler.second_order import keeping


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(keeping.Keeper, "holds_always", False)
    with without_inductor() as given:
        yield given


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(keeping, "SMALL_BYTES", 0)


def derivatives(fn, args, order=2):
    """The gradients of a loss on the results and on their derivatives by the first argument."""
    parameters = list(fn.parameters()) if isinstance(fn, nn.Module) else []
    leaves = [each for each in (*args, *parameters) if getattr(each, "requires_grad", False)]
    terms = [each for each in internals.tree_leaves(fn(*args)) if each.requires_grad]
    loss = latest = sum(each.float().sin().sum() for each in terms)
    for _ in range(order - 1):
        [slope] = torch.autograd.grad(latest, args[0], create_graph=True)
        terms.append(slope)
        loss = loss + (latest := slope.sin().sum())
    return terms, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_as_eager(fn, args, order=2, **kwargs):
    ours = derivatives(compile_for_real(copy.deepcopy(fn), **kwargs), args, order)
    torch.testing.assert_close(ours, derivatives(fn, args, order), rtol=1e-4, atol=1e-4)


def layer(x, w):
    return torch.tanh(F.linear(x, w))


def small():
    return [rand(5, 4), weight(4, 4)]


def messages(x, e, senders, receivers, w):
    message = x[senders] * F.linear(e, w).tanh()
    return torch.zeros_like(x).index_add(0, receivers, message).tanh()


def calls(module):
    return {str(node.target) for node in module.graph.nodes}


def test_the_gradient_is_a_graph_that_gets_the_rules(graphs):
    assert_as_eager(messages, [*graph(), weight(32, 32)])
    assert len(graphs) == 2
    assert "meshfuse.messages.default" in calls(graphs[1])


def test_a_checkpointed_region_is_replayed_as_it_was_before_the_rules(graphs):
    args = [*graph(), weight(32, 32)]
    assert_as_eager(lambda *given: checkpoint(messages, *given, use_reentrant=False), args)
    assert "meshfuse.messages.default" in calls(graphs[1])


def test_inductors_dropout_has_the_same_mask():
    x = rand(50, 4)
    y = compile_for_real(lambda x: F.dropout(F.dropout(x.exp(), 0.25), 0.5))(x)
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    [curvature] = torch.autograd.grad(slope.sum(), x)
    assert 0 < y.count_nonzero() < y.numel()
    torch.testing.assert_close((slope, curvature), (y, y))


def test_third_order(graphs):
    assert_as_eager(layer, small(), order=3)
    assert len(graphs) >= 3


def test_only_the_gradients_that_are_asked_for_are_computed(graphs):
    x, w = small()
    torch.autograd.grad(compile_for_real(layer)(x, w).sum(), x, create_graph=True)
    assert len(graphs[1].graph.output_node().all_input_nodes) == 1


def test_inside_forward_after_a_graph_break(graphs):
    def forces(x, w):
        energy = layer(x, w).square().sum()
        return energy, -torch.autograd.grad(energy, x, create_graph=True)[0]

    assert_as_eager(forces, small())


def with_break(x, w):
    hidden = layer(x, w)
    torch._dynamo.graph_break()
    return layer(hidden, w) * x  # one input of this graph comes from the two others


def writes_its_input(x, w):
    hidden = F.linear(x, w)
    torch._dynamo.graph_break()
    return hidden.add_(x).tanh_().sin(), hidden


def only_writes(x, w):
    hidden = F.linear(x, w)
    torch._dynamo.graph_break()
    hidden.tanh_()
    torch._dynamo.graph_break()
    return hidden


def stops_gradients(x, w):
    with torch.no_grad():
        scale = layer(x, w)
    return layer(x, w) * scale * x.exp().detach()


PROGRAMS = {
    "graph break": with_break,
    "written input": writes_its_input,
    "no result": only_writes,
    "no_grad and detach": stops_gradients,
    "one view": lambda x, w: layer(x, w)[:, 1],
    "views": lambda x, w: ((y := layer(x[None], w))[..., 0], y[..., :2], x[1], y.argmax()),
    "a result and its view": lambda x, w: ((y := layer(x, w))[0], y, y),
    "views of a product": lambda x, w: (
        (y := torch.einsum("fan,ab->fbn", x.view(5, 2, 2).sin(), w[:2, :2]))[0],
        y[:, 1],
    ),
    "views of a column-major result": lambda x, w: ((y := layer(x, w)[:4].T.sin())[0], y[1:]),
    "unbind": lambda x, w: layer(x, w).unbind(1),
    "checkpoint": lambda x, w: checkpoint(layer, x.sin(), w, use_reentrant=False),
    "constant": lambda x, w: layer(x * torch.tensor([1.0, 2, 3, 4], device=DEVICE), w),
    "norms": lambda x, w: F.layer_norm(F.silu(F.linear(x, w)), [4], w[0]).softmax(-1),
    "our norm": lambda x, w: meshfuse.ops.layer_norm(layer(x, w), [4], w[0]),
    "our affine": lambda x, w: meshfuse.ops.affine(x, w, w[0], "silu"),
    "vmap": lambda x, w: torch.vmap(layer, (0, None))(x, w),
    "func.grad": lambda x, w: torch.func.grad(lambda x: layer(x, w).sum())(x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(graphs, name):
    assert_as_eager(PROGRAMS[name], small())
    assert not any("vector_jacobian_product" in call for each in graphs for call in calls(each))


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="older AOTAutograd fails on such a result")
def test_a_result_that_needs_a_gradient_and_has_no_history(graphs):
    def fn(x, w):
        hidden = x.sin()
        with torch.no_grad():
            view = hidden[1:]
        return layer(x, w), view

    assert_as_eager(fn, small())


def test_inside_an_eager_checkpoint(graphs, nothing_is_small):
    args, compiled = small(), compile_for_real(layer)
    ours = derivatives(lambda x, w: checkpoint(compiled, x.sin(), w, use_reentrant=False), args)
    torch.testing.assert_close(ours, derivatives(lambda x, w: layer(x.sin(), w), args))


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_and_floats_that_vary(graphs, dynamic):
    def fn(x, w, scale):
        return layer(x * scale, w).view(x.shape[0] * 2, -1) / x.shape[0]

    compiled = compile_for_real(fn, dynamic=dynamic)
    for rows in range(10, 14):
        args, count = [rand(rows, 4), weight(4, 4), 1 / rows], len(graphs)
        torch.testing.assert_close(derivatives(compiled, args), derivatives(fn, args))
    assert len(graphs) == count


def test_sizes_that_depend_on_data(graphs, caplog):
    assert_as_eager(lambda x, w: layer(x[x[:, 0] > 0], w).sum(0), small(), fullgraph=True)
    assert "runs eagerly" in caplog.text


@pytest.mark.usefixtures("separate_layers")
def test_autocast(graphs):
    def under_autocast(fn, *args):
        with torch.autocast(DEVICE, torch.half):
            return fn(*args)

    args = small()
    ours, eager = (
        derivatives(partial(under_autocast, fn), args) for fn in (compile_for_real(layer), layer)
    )
    torch.testing.assert_close(ours, eager, rtol=1e-2, atol=1e-2)
    [inner] = graphs[1].graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
    assert inner.meta["example_value"].dtype == torch.half


def test_buffers_are_updated_once_and_read_as_they_were(graphs):
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    linear.parametrizations.weight[0]._u.normal_()  # so that each power iteration changes it
    eager = nn.Sequential(linear, nn.BatchNorm1d(4), nn.Tanh()).to(DEVICE)
    ours, args = copy.deepcopy(eager), [rand(6, 4)]

    def twice(model):
        return lambda x: (model(x), model(-x))

    found = derivatives(twice(compile_for_real(ours)), args)
    torch.testing.assert_close(found, derivatives(twice(eager), args), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())


def test_dropout_inside_fused_messages_has_the_same_mask(graphs):
    def fn(x, e, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, F.dropout(x[senders] * e, 0.5))

    x, *others = graph()
    y = compile_for_real(fn)(x, *others)
    assert "meshfuse.messages.default" in calls(graphs[0])
    [plain] = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(y.square().sum(), x, create_graph=True)[0], plain
    )


def test_a_vectorised_hessian(graphs):
    x, w = small()
    ours, eager = (
        torch.autograd.functional.jacobian(partial(fn, w=w), x, create_graph=True, vectorize=True)
        for fn in (compile_for_real(layer), layer)
    )
    found = [torch.autograd.grad(each.square().sum(), (x, w)) for each in (ours, eager)]
    torch.testing.assert_close(*found)


def test_backward_with_create_graph(graphs):
    found = []
    for fn in (compile_for_real(layer), layer):
        torch.manual_seed(0)
        x, w = small()
        with warnings.catch_warnings(action="ignore"):
            fn(x, w).sum().backward(create_graph=True)
        found.append(torch.autograd.grad((x.grad.sum() * w.grad).sum(), (x, w)))
    torch.testing.assert_close(*found)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(context, inputs, _output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, grad):
        return grad * 3 * context.saved_tensors[0] ** 2


REFUSED = {
    "autograd.Function": lambda x: Cube.apply(x),
    "rand_like draws": lambda x: (x * torch.rand_like(x)).sin(),
    "dropout draws": lambda x: checkpoint(F.dropout, x.sin(), use_reentrant=False),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_replayed_is_refused(graphs, reason):
    x = rand(5, 4)
    y = compile_for_real(REFUSED[reason])(x)
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(y.sum(), x, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match=reason):
        torch.autograd.grad((slope * x).sum(), x)


@pytest.mark.parametrize("spelling", ["autograd", "func"])
def test_a_gradient_inside_the_graph_through_a_function(graphs, spelling):
    def fn(x):
        if spelling == "func":
            return torch.func.grad(lambda x: Cube.apply(x).sin().sum())(x) * x
        return torch.autograd.grad(Cube.apply(x).sin().sum(), x, create_graph=True)[0] * x

    with internals.tracing_autograd():
        assert_as_eager(fn, [rand(5, 4, scale=0.5)], order=1)


def test_a_hidden_random_draw_is_refused(graphs):
    @torch.compiler.allow_in_graph
    def noisy(x):
        return x * torch.rand_like(x)

    x = rand(5, 4)
    y = compile_for_real(lambda x: noisy(x).sin())(x)
    with pytest.raises(RuntimeError, match="draws random numbers"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_dropout_beside_a_gradient_inside_the_graph_is_refused(graphs):
    x = rand(5, 4)
    y = compile_for_real(lambda x: F.dropout(torch.func.grad(lambda x: x.sin().sum())(x)))(x)
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="dropouts"):
        slope.sum().backward()


def test_a_written_out_gradient_saves_fewer_edge_tensors(graphs):
    def forces(x, e, senders, receivers, w):
        energy = x
        for _ in range(2):
            energy = messages(energy, e, senders, receivers, w)
        return torch.autograd.grad(energy.sum(), e, create_graph=True)[0]

    def saved(**options):
        torch.compiler.reset()
        sizes = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id)
        with internals.tracing_autograd(), hooks:
            compile_for_real(forces, options=options)(*graph(), weight(32, 32))
        return sizes.count(40 * 32)

    assert saved() < saved(**{"meshfuse.disable": ["gradients", "dedupe"]})


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = compile_for_real(layer, options=FORCE | {"triton.cudagraphs": True})
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        args = small()
        torch.testing.assert_close(derivatives(compiled, args)[1], derivatives(layer, args)[1])


def test_the_remedy_for_a_refusal_works(graphs):
    cube = torch.compiler.disable(Cube.apply)
    assert_as_eager(lambda x, w: cube(layer(x, w)).sin(), small())


def test_an_input_that_was_written_since_is_an_error(graphs):
    x, w = small()
    y = compile_for_real(lambda x, w: (x + w[0]).sin())(x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_inputs_are_held_for_coordinates_and_freed_by_backward(graphs, nothing_is_small):
    x, compiled = rand(5, 4), compile_for_real(lambda x: x.exp())
    y = compiled(hidden := x.sin().cos())
    reference = weakref.ref(hidden)
    del hidden
    torch.autograd.grad(y.sum(), x, create_graph=True)
    assert reference() is not None
    y.sum().backward()
    gc.collect()
    assert reference() is None
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_other_programs_hold_no_input_until_one_is_missed(graphs, nothing_is_small):
    w, compiled = nn.Parameter(rand(5, 4)), compile_for_real(lambda x: x.exp())
    y = compiled(hidden := w * 2)
    reference = weakref.ref(hidden)
    del hidden
    assert reference() is None
    with pytest.raises(RuntimeError, match="run the step again"):
        torch.autograd.grad(y.sum(), w, create_graph=True)
    [slope] = torch.autograd.grad(compiled(w * 2).sum(), w, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), w)[0], 4 * (2 * w).exp())


def test_an_input_that_backward_saves_serves_without_being_held(graphs, nothing_is_small):
    w = nn.Parameter(rand(5, 4))
    [slope] = torch.autograd.grad(
        compile_for_real(lambda x: x.sin())(w * 2).sum(), w, create_graph=True
    )
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), w)[0], -4 * (2 * w).sin())


def blocks(compile_each, x, w, between=lambda hidden: None):
    """Residual blocks that are compiled one by one, and weak references to their results."""
    block, references = compile_each(lambda x, w: x + layer(x.half().float(), w)), []
    for _ in range(3):
        between(x := block(x, w))
        references.append(weakref.ref(x.untyped_storage()))
    return x, references


def halve_gradient(hidden):
    hidden.register_hook(lambda grad: grad / 2)


def clip(hidden):
    with torch.no_grad():
        hidden.clamp_(-0.5, 0.5)


@pytest.mark.parametrize("between", [id, halve_gradient, clip])
def test_the_result_of_another_graph_is_computed_again_instead_of_held(
    graphs, nothing_is_small, between
):
    x, w = rand(5, 4), nn.Parameter(weight(4, 4))
    _y, references = blocks(compile_for_real, x, w, between)
    assert [each() is not None for each in references] == [between is clip] * 2 + [True]
    ours, eager = (
        derivatives(lambda x, w, how=how: blocks(how, x, w, between)[0], [x, w])
        for how in (compile_for_real, lambda fn: fn)
    )
    torch.testing.assert_close(ours, eager, rtol=2e-3, atol=2e-3)


def test_a_result_is_computed_again_with_its_dropout_mask(graphs, nothing_is_small):
    x = rand(50, 4)
    y = compile_for_real(torch.exp)(compile_for_real(lambda x: F.dropout(x, 0.5) + 1)(x))
    [plain] = torch.autograd.grad(y.sum(), x, retain_graph=True)
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close((slope, *torch.autograd.grad(slope.sum(), x)), (plain, 2 * plain))
