"""An imported model behaves as a module."""

import copy
import io
import weakref

import numpy as np
import pytest
import torch
from support import DEVICE, check, compile_for_real
from support.onnx.graphs import Counting, assert_matches, floats, parse, save

from meshfuse.bench.onnx_encoder import Sizes, encoder
from meshfuse.onnx import InputError, load

TEXT = """(float[N, 4] x, int64[N] steps) => (float[N, 3] y, float[N, 4] scaled) {
    f = Cast<to=1>(steps)  c = Unsqueeze(f, axis)  shifted = Add(x, c)  scaled = Mul(shifted, half)
    n = BatchNormalization(scaled, gain, gain, mean, variance)
    p = MatMul(n, w)  y = Add(p, bias)
}"""


@pytest.fixture
def path(tmp_path):
    weights = {"w": floats(4, 3), "bias": floats(1), "gain": floats(4), "mean": floats(4)}
    numbers = {"axis": np.array([1]), "half": np.array([0.5], np.float32)}
    return save(tmp_path, parse(TEXT, variance=np.ones(4, np.float32), **weights, **numbers))


def inputs(dtype=torch.float32):
    return torch.randn(5, 4, dtype=dtype), torch.arange(5)


def test_inputs_go_by_position_or_by_name(path):
    model, (x, steps) = load(path), inputs()
    assert (model.input_names, model.output_names) == (("x", "steps"), ("y", "scaled"))
    assert_matches(model, path, (x, steps))
    for call in (model, torch.compile(model, backend="eager", fullgraph=True)):
        torch.testing.assert_close(call(steps=steps, x=x), model(x, steps))
        torch.testing.assert_close(call(x, steps=steps), model(x, steps))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, s: m(x), r"the inputs \['steps'\] are missing"),
        (lambda m, x, s: m(x, s, s), "got 3 inputs"),
        (lambda m, x, s: m(x, step=s), r"no input 'step'; its inputs are \['x', 'steps'\]"),
        (lambda m, x, s: m(x, s, x=x), "'x' is given both by position and by name"),
        (lambda m, x, s: m(x.numpy(), s), "'x' must be a tensor, got ndarray"),
        (lambda m, x, s: m(x, s.int()), "'steps' must have dtype int64, got int32"),
        (lambda m, x, s: m(x.T, s), r"'x' must have shape \['N', 4\], got \[4, 5\]"),
        (lambda m, x, s: m(x[0], s), r"'x' must have shape \['N', 4\], got \[4\]"),
        (lambda m, x, s: m(x.to("meta"), s), "'x' is on meta, and the model on cpu"),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_wrong_inputs(path, call, message, compiled):
    model = torch.compile(load(path), backend="eager") if compiled else load(path)
    with pytest.raises(InputError, match=message):
        call(model, *inputs())


def test_weights_are_parameters_and_statistics_are_buffers(path):
    model = load(path)
    parameters = {"weights.w", "weights.bias", "weights.gain"}
    assert set(dict(model.named_parameters())) == parameters
    assert set(model.state_dict()) == parameters | {"weights.mean", "weights.variance"}


def test_fine_tuning_and_its_checkpoint(path):
    model, arguments = load(path), inputs()
    target = model(*arguments)[0].detach() * 0.5 + 1
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append((model(*arguments)[0] - target).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 20
    (fresh := load(path)).load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh(*arguments), model(*arguments))


def test_copies_and_pickles_have_their_own_weights(path):
    model, arguments, file = load(path), inputs(), io.BytesIO()
    expected = model(*arguments)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.nn.init.zeros_(model.weights.w)
    for duplicate in copies:
        torch.testing.assert_close(duplicate(*arguments), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_converting_the_module_converts_its_casts(path, dtype):
    x, steps = inputs(dtype)
    results, expected = load(path).to(dtype)(x, steps), load(path)(x.float(), steps)
    assert [y.dtype for y in results] == [dtype] * 2
    torch.testing.assert_close([y.float() for y in results], expected, rtol=0.05, atol=0.05)


def test_a_constant_output_is_the_callers_own(tmp_path):
    model = load(save(tmp_path, parse("() => (int64[] y) { y = Identity(c) }", c=np.arange(3))))
    model()[0].zero_()
    assert model()[0].tolist() == [0, 1, 2]


def test_values_are_freed_after_their_last_reader(tmp_path):
    text = "(float[N] x) => (float[] y) { a = Sin(x) b = Cos(a) y = Tan(b) }"
    results, alive = [], []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            if function is torch.tan:
                alive.extend(result() is not None for result in results)
            value = function(*args, **(kwargs or {}))
            results.extend([weakref.ref(value)] if function in (torch.sin, torch.cos) else [])
            return value

    model, x = load(save(tmp_path, parse(text))), torch.ones(3)
    with Watching():
        model(x)
    assert alive == [False, True]


def test_many_models_do_not_share_dynamos_limit(tmp_path):
    backend = Counting()
    for count in range(1, 11):
        text = "(float[N] x) => (float[] y) { y = Add(x, c) }"
        model = load(save(tmp_path, parse(text, c=np.float32(count))))
        assert torch.compile(model, backend=backend, fullgraph=True)(torch.zeros(1))[0] == count
    assert len(backend.graphs) == 10


def test_names_stay_text(tmp_path):
    names = ["forward", "training", "class", "a.b", "a/b", "1", "é", "x); raise SystemExit #\n"]
    model = parse("(float[2] x) => (float[] y) { y = Sum(x) }", **{n: floats(2) for n in names})
    model.graph.node[0].input.extend(names)
    model.graph.input[0].name = model.graph.node[0].input[0] = odd = '"""\n{x}\\'
    module, x = load(path := save(tmp_path, model)), torch.randn(2)
    assert len(module.state_dict()) == len(names)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_matches(lambda x: compiled(**{odd: x}), path, [x])


def test_functions_are_inlined_and_nodes_may_come_in_any_order(tmp_path):
    text = """(float[3] x) => (float[] y) { y = local.Twice<by=3.0>(a)  a = Neg(x) }
        <domain: "local", opset_import: ["": 17]>
        Twice<by>(p) => (q) { k = Constant<value_float: float = @by>()  q = Mul(p, k) }"""
    assert load(save(tmp_path, parse(text)))(torch.ones(3))[0].tolist() == [-3] * 3


def small_encoder(folder, dtype):
    path = save(folder, encoder(Sizes(1, 32, 2, 64, 100, 64), dtype))
    return path, [torch.randint(limit, (3, 20), device=DEVICE) for limit in (100, 2)]


def test_the_gradients_of_an_encoder_through_the_rules(tmp_path):
    path, arguments = small_encoder(tmp_path, np.float32)
    model = load(path).to(DEVICE)
    model.weights.weight_7.requires_grad_(False)  # the keys' bias, whose gradient is all rounding
    assert check(model, arguments, eps=1e-6).applied["norm"] == 3


@pytest.mark.usefixtures("plain_cpu")
def test_an_encoder_through_inductor(tmp_path):
    """With as many tokens as heads, Inductor's attention patterns could misread the keys."""
    path, _ = small_encoder(tmp_path, np.float32)
    model, tokens = load(path).to(DEVICE), torch.tensor([[3, 7]], device=DEVICE)
    model.weights.weight_4.data *= 100  # of the queries, so that the keys matter
    compiled = compile_for_real(model, fullgraph=True, options={"meshfuse.disable": ["attention"]})
    with torch.no_grad():
        torch.testing.assert_close(compiled(tokens, tokens**0), model(tokens, tokens**0))
