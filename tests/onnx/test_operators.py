"""What ONNX's own cases leave out: older opsets, `FusedMatMul`, and corners."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, Traced, check
from support.onnx.graphs import assert_matches, floats, from_runtime, parse, random_inputs, save

from meshfuse.onnx import load
from meshfuse.onnx.manual import operator_table

IMAGE = "float[2, 4, 7, 6] x"
EXPANDED = "u = Unsqueeze(i, axis) s = Shape(e) k = Expand(u, s)"
ASYMMETRIC = 'coordinate_transformation_mode="asymmetric"'
WEIGHTS = {
    "kernel": floats(4, 2, 3, 2),
    "channels": floats(4),
    "positive": np.abs(floats(4)) + 0.5,
    "groups": floats(2),
    "larger": np.array([1, 1, 2, 1.5], np.float32),
    "smaller": np.array([1, 1, 0.6, 0.5], np.float32),
    "inexact": np.array([1, 1, 1.2, 0.6], np.float32),
    "last": np.array([-1]),
    "largest": np.array([2**63 - 1]),
    "none": np.array([], np.float32),
    "pads": np.array([0, 0, -2, 3, 0, 0, 2, -1]),
}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Slice<starts=[1, -5], ends=[1000, -1], axes=[1, 3]>(x)"),
        (9, "y, z = Split<axis=2, split=[3, 4]>(x)"),
        (9, "u = Unsqueeze<axes=[0, 3]>(x) y = Squeeze<axes=[0]>(u)"),
        (9, "y = Clip<min=-0.5, max=0.25>(x)"),
        (9, "y = Pad<pads=[0, 0, 1, 2, 0, 1, 0, 3], value=1.5>(x)"),
        (9, "y, i = TopK<k=3, axis=2>(x)"),
        (9, "y = ReduceSum<axes=[1, 3], keepdims=0>(x)"),
        (9, "y = Dropout<ratio=0.5>(x)"),
        (9, "y = BatchNormalization(x, channels, channels, channels, positive)"),
        (9, "y = Upsample(x, larger)"),
        (9, 'y = Upsample<mode="linear">(x, larger)'),
        (10, "y = Resize(x, smaller)"),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, larger)'),
        (10, "y = Resize(x, inexact)"),
        (13, f'y = Resize<{ASYMMETRIC}, nearest_mode="floor">(x, , inexact)'),
        (13, 'y = Resize<nearest_mode="floor">(x, , inexact)'),
        (13, "y = Slice(x, last, largest, last, last)"),
        (13, "s = Shape(x) p = Pow(s, last) y = Cast<to=1>(p)"),
        (11, "y = Softmax(x)"),
        (12, "y = LogSoftmax<axis=2>(x)"),
        (12, "y = Hardmax<axis=-2>(x)"),
        (13, 'y = Pad<mode="reflect">(x, pads)'),
        (13, 'y = Pad<mode="edge">(x, pads)'),
        (13, "y = Conv<group=2, pads=[0, 1, 2, 0], dilations=[2, 1]>(x, kernel, channels)"),
        (13, 'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2, 3]>(x, kernel)'),
        (13, "y = ConvTranspose<group=2, strides=[2, 3], pads=[1, 0, 0, 2]>(x, kernel, channels)"),
        (13, 'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 1]>(x, kernel)'),
        (13, "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[2, 0, 1, 0], ceil_mode=1>(x)"),
        (13, "m, i = MaxPool<kernel_shape=[2, 3], storage_order=1>(x) y = Cast<to=1>(i)"),
        (
            19,
            "y = AveragePool<kernel_shape=[3, 3], strides=[3, 2], pads=[0,1,0,0], ceil_mode=1>(x)",
        ),
        (21, "y = GroupNormalization<num_groups=2>(x, channels, positive)"),
    ],
)
def test_as_the_runtime(tmp_path, opset, body):
    path = save(tmp_path, parse(f"({IMAGE}) => (float[] y) {{ {body} }}", opset, **WEIGHTS))
    assert_matches(load(path), path, random_inputs(path))


@pytest.mark.parametrize(
    ("opset", "kind", "dtype", "body"),
    [
        (9, "float", np.float32, "Clip<min=0.0>(x)"),
        (9, "float", np.float32, "Clip<max=0.0>(x)"),
        *(
            (17, kind, dtype, body)
            for kind, dtype in (("float16", np.half), ("float", np.float32), ("double", float))
            for body in ("Clip(x)", "Clip(x, bound)", "Clip(x, , bound)")
        ),
    ],
)
def test_an_absent_bound_of_clip_is_the_largest_float(tmp_path, opset, kind, dtype, body):
    text = f"({kind}[5] x) => ({kind}[5] y) {{ y = {body} }}"
    path = save(tmp_path, parse(text, opset, bound=np.zeros((), dtype)))
    x = torch.from_numpy(np.array([-np.inf, -1, 1, np.inf, np.nan], dtype))
    [y], [expected] = load(path)(x), from_runtime(path, [x])
    assert y[:4].isfinite().all()
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def test_integers_to_negative_powers(tmp_path, plain_cpu):
    """Both widths are in one model, so that Inductor builds once."""
    given = "int32[6, 1] x, int64[6, 1] w, int64[6] e"
    results = "int32[] a, int32[] b, int32[] c, int64[] p, int64[] q, int64[] r"
    body = """a = Pow(x, odd) b = Pow(x, even) c = Pow(x, e)
        p = Pow(w, odd) q = Pow(w, even) r = Pow(w, e)"""
    path = save(
        tmp_path,
        parse(f"({given}) => ({results}) {{ {body} }}", odd=np.array(-1), even=np.array(-2)),
    )
    x, e = torch.tensor([[-3], [-2], [-1], [1], [2], [3]]), torch.tensor([-99, -2, -1, 0, 2, 3])
    for model in (load(path), torch.compile(load(path), backend="meshfuse")):
        with torch.no_grad():  # as `assert_matches` calls it, so that the graph is the same
            of_zero = model(x.int() * 0, x * 0, e)  # ONNX Runtime's result is undefined
        assert not of_zero[0].any() | of_zero[3].any()
        assert_matches(model, path, [x.int(), x, e])


def test_sizes_to_negative_powers(tmp_path):
    text = "(float[A, B, C] x) => (int64[3] y) { s = Shape(x) y = Pow(s, e) }"
    model = load(save(tmp_path, parse(text, e=np.array(-99))))
    assert model(torch.empty(0, 1, 2))[0].tolist() == [0, 1, 0]


def test_group_norm_had_a_scale_for_each_group(tmp_path):
    text = f"({IMAGE}) => (float[] y) {{ y = GroupNormalization<num_groups=2>(x, groups, groups) }}"
    x, by = torch.randn(2, 4, 7, 6), torch.tensor(WEIGHTS["groups"])[:, None]
    expected = torch.nn.functional.layer_norm(x.view(2, 2, -1), [84]) * by + by
    [y] = load(save(tmp_path, parse(text, 18, **WEIGHTS)))(x)
    torch.testing.assert_close(y, expected.view_as(x))


def fused_matmul(folder, a, b, flags):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    settings = ", ".join(f"{name}={flag}" for name, flag in zip(names, flags, strict=False))
    node = f"y = com.microsoft.FusedMatMul<alpha=0.3, {settings}>(a, b)"
    return save(folder, parse(f"(float{a} a, float{b} b) => (float[] y) {{ {node} }}"))


@pytest.mark.parametrize("flags", [*itertools.product((0, 1), repeat=4)])
@pytest.mark.parametrize("rank", [3, 4])
def test_fused_matmul(tmp_path, flags, rank):
    path = fused_matmul(tmp_path, [3] * rank, [3] * rank, flags)
    assert_matches(load(path), path, random_inputs(path))


@pytest.mark.parametrize(
    ("a", "b"), [([3], [2, 4, 3]), ([2, 3, 4], [3]), ([1, 3, 5], [2, 1, 4, 3])]
)
def test_fused_matmul_broadcasts_and_transposes_no_vector(tmp_path, a, b):
    """Against the formula, since ONNX Runtime gets a transposed batch times a vector wrong."""
    inputs = random_inputs(path := fused_matmul(tmp_path, a, b, (1, 1)))
    left, right = (x.mT if x.ndim > 1 else x for x in inputs)
    torch.testing.assert_close(load(path)(*inputs)[0], 0.3 * left @ right)


def test_a_batch_is_moved_only_between_equal_ranks(tmp_path):
    path = fused_matmul(tmp_path, [3, 3, 3], [3, 3], (0, 0, 1))
    with pytest.raises(RuntimeError, match="equal ranks of 3 or more, got 3 and 2"):
        load(path)(*random_inputs(path))


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("Div", lambda a, b: a // b),
        ("Mod", lambda a, b: a % b),
        ("Max", np.maximum),
        ("Less", np.less),
        ("Sub", np.subtract),
    ],
)
def test_unsigned_values_past_the_signed_range(tmp_path, operator, function):
    values = np.array([1, 3, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 1], np.uint64)
    a, b = np.repeat(values, 6), np.tile(values, 6)
    text = f"(uint64[N] a, uint64[N] b) => (uint64[] y) {{ y = {operator}(a, b) }}"
    [y] = load(save(tmp_path, parse(text)))(torch.from_numpy(a), torch.from_numpy(b))
    assert y.tolist() == function(a, b).tolist()


@pytest.mark.parametrize(
    "body",
    [
        f'{EXPANDED} y = ScatterElements<reduction="add">(x, k, e)',
        'k = Unsqueeze(i, axis) y = ScatterND<reduction="add">(x, k, e)',
        f"{EXPANDED} y = GatherElements(x, k)",
        "k = Unsqueeze(i, axis) y = GatherND(x, k)",
    ],
)
def test_rows_by_negative_indices(tmp_path, body):
    text = f"(float[9, 32] x, float[E, 32] e, int64[E] i) => (float[] y) {{ {body} }}"
    path = save(tmp_path, parse(text, axis=np.array([1])))
    model, inputs = load(path).to(DEVICE), [x.to(DEVICE) for x in random_inputs(path, 40)]
    inputs[2] = inputs[2].clamp_max(8)
    assert_matches(model, path, inputs)
    inputs[0].requires_grad_()
    assert check(model, inputs).applied["segment_sum"] == 1


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        ("p = Gemm<transB=1>(x, w, b) y = Relu(p)", "relu"),
        ("p = Gemm(x, w, b) y = Gelu(p)", "gelu"),
        ("p = Gemm<transA=1, beta=0.5>(x, w, b) s = Sigmoid(p) y = Mul(p, s)", "silu"),
        ("p = Gemm<alpha=0.5>(x, w, b) y = Relu(p)", "relu"),
        ("t = Transpose(w) p = MatMul(x, t) q = Add(b, p) y = Relu(q)", "relu"),
    ],
)
def test_a_product_takes_in_its_activation(tmp_path, body, activation):
    text = f"(float[32, 32] x) => (float[] y) {{ {body} }}"
    path = save(tmp_path, parse(text, 20, w=floats(32, 32) / 6, b=floats(32)))
    model, backend = load(path).to(DEVICE), Traced()
    assert_matches(torch.compile(model, backend=backend), path, [torch.randn(32, 32).to(DEVICE)])
    assert [f"'{activation}'" in graph.code for graph in backend.rewritten] == [True]
    assert backend.applied["affine"] == 1


def test_gelu_keeps_its_tail_on_a_cpu_that_computes_in_float16(tmp_path, monkeypatch):
    """There PyTorch gives float16 to oneDNN, as it does float32 on others."""
    x, gelu = torch.linspace(-5, -3, 64).half(), torch.nn.functional.gelu
    exact = gelu(x.double())
    monkeypatch.setattr("torch.nn.functional.gelu", lambda x, **how: gelu(x.float(), **how).to(x))
    path = save(tmp_path, parse("(float16[64] x) => (float16[64] y) { y = Gelu(x) }", 20))
    [y] = load(path)(x)
    assert y.dtype == x.dtype
    torch.testing.assert_close(y.double(), exact, rtol=2**-11, atol=2**-25)  # one rounding


def test_the_docs_list_the_table():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    [listed] = re.findall(r"\| Family .*?\n\n", page + "\n", re.DOTALL)
    assert listed.strip() == operator_table(), "print it with python -m meshfuse.onnx.manual"
