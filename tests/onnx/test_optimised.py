"""The operators that ONNX Runtime's optimisers write, against ONNX Runtime itself."""

import numpy as np
import onnxruntime
import pytest
import torch
from support import DEVICE, Traced, slow
from support.onnx.graphs import assert_matches, floats, from_runtime, parse, save

from meshfuse.bench.onnx import fetch_minilm
from meshfuse.onnx import ModelError, load
from meshfuse.onnx.dtypes import DTYPES
from meshfuse.onnx.reading import read_model

X = "float[2, 5, 16] x"
ATTEND = "com.microsoft.Attention<num_heads=2"
MULTI = "com.microsoft.MultiHeadAttention<num_heads=2"
EMBED = "com.microsoft.EmbedLayerNormalization"


def integers(*values):
    return np.array(values, np.int32)


WEIGHTS = {
    **{name: floats(16) for name in ("scale", "shift", "bias")},
    "qkv": floats(16, 48) / 4,
    "qkv_bias": floats(48),
    "narrow": floats(16, 40) / 4,
    "other": floats(2, 7, 16),
    "cached": floats(2, 2, 3, 8),
    "past": floats(2, 2, 2, 3, 8),
    "relative": floats(1, 2, 5, 5),
    "shared": floats(5, 16),
    "words": floats(9, 16),
    "kernel": floats(3, 5, 2),
    "ends": integers(5, 3),
    "spans": integers(5, 4, 2, 1),
    "kept": integers([1, 1, 1, 0, 0], [0, 1, 1, 1, 1]),
    "kept_with_past": integers([1] * 6 + [0, 0], [0] + [1] * 7),
    "nothing_kept": integers([0] * 5, [1] * 5),
    "pairs": (floats(2, 5, 5) > -0.5).astype(np.int32) | np.eye(5, dtype=np.int32),
    "ids": integers([8, 0, 3, 3, 1], [2, 7, 7, 4, 0]),
    "places": integers([4, 3, 2, 1, 0]),
}


def model_of(folder, body, opset=12, given=X):
    """Its outputs are the values that `body` names y, z and w. `kept_count` holds integers."""
    names = body.replace(",", " ").split()
    outputs = [f"float[] {name}" for name in "yzw" if name in names]
    outputs += ["int32[] kept_count"] * ("kept_count" in names)
    used = {name: value for name, value in WEIGHTS.items() if name in body}
    return save(folder, parse(f"({given}) => ({', '.join(outputs)}) {{ {body} }}", opset, **used))


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.Gelu(x) z = com.microsoft.BiasGelu(x, bias)",
        "y = com.microsoft.FastGelu(x) z = com.microsoft.FastGelu(x, bias)",
        "y = com.microsoft.QuickGelu(x) z = com.microsoft.QuickGelu<alpha=1.0>(x)",
        "y, z, w = LayerNormalization<epsilon=0.1>(x, scale, shift)",
        "y, z = SimplifiedLayerNormalization<epsilon=0.1>(x, scale)",
        "y = com.microsoft.SkipLayerNormalization(x, shared, scale)",
        "y, , , z = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, x, scale, shift, bias)",
        "y, , , z = com.microsoft.SkipSimplifiedLayerNormalization(x, x, scale, bias)",
        f"y, kept_count, z = {EMBED}(ids, kept, words, shared, words, scale, shift, kept)",
        f"y, kept_count = {EMBED}(ids, , words, shared, , scale, shift, , places)",
        'm = Flatten<axis=2>(x) y = com.microsoft.FusedGemm<activation="Relu">(m, qkv, qkv_bias)',
        """m = Flatten<axis=2>(x) y = com.microsoft.FusedGemm<activation="HardSigmoid",
            activation_alpha=0.3, activation_beta=0.4, transB=1>(m, words)""",
        """y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.0],
            pads=[1, 0]>(x, kernel)""",
        'y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, kernel)',
        f"y = {ATTEND}, scale=0.1>(x, qkv, qkv_bias, ends)",
        f"y = {ATTEND}>(x, qkv, qkv_bias, spans)",
        f"y = {ATTEND}, mask_filter_value=-1.0>(x, qkv, qkv_bias, nothing_kept)",
        f"y = {ATTEND}>(x, qkv, qkv_bias, pairs, , relative)",
        f"y = {ATTEND}, unidirectional=1>(x, qkv, qkv_bias)",
        f"y = {ATTEND}, unidirectional=1, mask_filter_value=-9.0>(x, qkv, qkv_bias, kept)",
        f"y, z = {ATTEND}, unidirectional=1>(x, qkv, qkv_bias, kept_with_past, past)",
        f"b = ReduceMax<axes=[0], keepdims=0>(narrow) "
        f"y = {ATTEND}, qkv_hidden_sizes=[16, 16, 8]>(x, narrow, b)",
        f"y = {MULTI}>(x, other, other, qkv_bias, ends)",
        f"y = {MULTI}>(x, x, x, , kept, relative)",
        f"y = {MULTI}, unidirectional=1>(x, x, x)",
        f"y = {MULTI}>(x, cached, cached, qkv_bias)",
        f"y, z, w = {MULTI}, unidirectional=1>(x, x, x, qkv_bias, , , cached, cached)",
    ],
)
def test_as_the_runtime(tmp_path, body):
    path = model_of(tmp_path, body)
    assert_matches(load(path), path, [torch.randn(2, 5, 16)])


@pytest.mark.parametrize("count", [2, 3])
def test_packed_operands(tmp_path, count):
    """Against the unpacked form, since ONNX Runtime takes these on a GPU only."""
    packed = torch.randn(2, 5, 2, 3, 8)
    q, k, v = (piece.flatten(2) for piece in packed.unbind(3))
    plain = model_of(tmp_path, f"y = {MULTI}>(q, k, v)", given="float[] q, float[] k, float[] v")
    expected = from_runtime(plain, [q, k, v])
    names, inputs = ("p", [packed]) if count == 3 else ("qp", [q, packed[:, :, :, 1:]])
    given = ", ".join(f"float[] {name}" for name in names)
    model = load(model_of(tmp_path, f"y = {MULTI}>({', '.join(names)})", given=given))
    torch.testing.assert_close([*model(*inputs)], expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"y = {ATTEND}, do_rotary=1>(x, qkv)", "Attention with do_rotary=1"),
        (f"y = {MULTI}>(x, x, x, , , , x, x, ends)", "Attention with more than 8 inputs"),
        (f"y, , , z = {MULTI}>(x, x, x)", "Attention with more than 3 outputs"),
        ("y = com.microsoft.Attention(x, qkv)", "lacks the attribute 'num_heads'"),
    ],
)
def test_what_is_not_supported_is_refused_on_loading(tmp_path, body, message):
    with pytest.raises(ModelError, match=message):
        load(model_of(tmp_path, body))


def test_a_fused_encoder_gets_the_rules_in_one_graph_for_all_sizes(tmp_path):
    body = f"""
        h, ends = {EMBED}(ids, , words, positions, , scale, shift, mask)
        a = {ATTEND}>(h, qkv, qkv_bias, ends)  p = MatMul(a, out)
        n = com.microsoft.SkipLayerNormalization(p, h, scale, shift, bias)
        u = MatMul(n, up)  g = com.microsoft.BiasGelu(u, up_bias)  d = MatMul(g, down)
        y = com.microsoft.SkipLayerNormalization(d, n, scale, shift, bias)"""
    shapes = {"words": (9, 32), "positions": (9, 32), "qkv": (32, 96), "qkv_bias": (96,)}
    shapes |= {"out": (32, 32), "up": (32, 64), "up_bias": (64,), "down": (64, 32)}
    shapes |= dict.fromkeys(("scale", "shift", "bias"), (32,))
    weights = {name: floats(*shape) / 4 for name, shape in shapes.items()}
    text = f"(int32[B, L] ids, int32[B, L] mask) => (float[] y) {{ {body} }}"
    path, backend = save(tmp_path, parse(text, 12, **weights)), Traced()
    model = torch.compile(load(path).to(DEVICE), backend=backend, fullgraph=True, dynamic=True)
    for batch, length in ((2, 5), (3, 7)):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        inputs = [x.to(DEVICE, torch.int32) for x in (torch.randint(9, mask.shape), mask)]
        assert_matches(model, path, inputs)
    assert backend.record.graphs == 1
    assert backend.applied["norm"] == 3
    assert "fused 2 linears" in str(backend.report)
    assert not backend.calls("bmm")


def by_the_session(source, target):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])
    return "BiasGelu"


def by_the_transformer_tool(source, target, multi_head=False):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.use_multi_head_attention = options.enable_gelu_approximation = multi_head
    optimised = optimize_model(str(source), optimization_options=options, opt_level=0)
    optimised.save_model_to_file(str(target))
    return "MultiHeadAttention" if multi_head else "Attention"


@slow
@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize(
    "optimise",
    [by_the_session, by_the_transformer_tool, lambda *paths: by_the_transformer_tool(*paths, True)],
)
def test_minilm_as_the_runtime_optimises_it(tmp_path, optimise):
    expected = optimise(fetch_minilm(), path := tmp_path / "optimised.onnx")
    graph = read_model(path).graph
    assert expected in {node.op_type for node in graph.node}
    model, mask = load(path).to(DEVICE), torch.arange(20) < torch.tensor([[20], [7], [13]])
    tokens = torch.randint(1000, mask.shape), mask, torch.zeros_like(mask)
    dtypes = (DTYPES[value.type.tensor_type.elem_type] for value in graph.input)
    inputs = [x.to(DEVICE, dtype) for x, dtype in zip(tokens, dtypes, strict=True)]
    assert_matches(model, path, inputs, 1e-4)
    assert_matches(torch.compile(model, backend="meshfuse", fullgraph=True), path, inputs, 1e-4)
