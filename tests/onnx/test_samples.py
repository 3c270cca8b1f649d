"""The models with which ONNX Runtime tests its fusions. They are not ours to ship."""

import pytest
import torch
from support import DEVICE, Traced, compile_for_real, slow
from support.onnx.graphs import SAMPLES, assert_matches, random_inputs

from meshfuse.onnx import load

ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="set MESHFUSE_ONNX_MODELS to a folder"))
each_model = pytest.mark.parametrize(
    "path", [pytest.param(p, id=p.stem) for p in sorted(SAMPLES.glob("*.onnx"))] or [ABSENT]
)
LONG = 40  # past what the matmul rule takes for a short contraction


def loaded(path):
    return load(path).to(DEVICE), [x.to(DEVICE) for x in random_inputs(path, LONG)]


def is_transposed(node):
    is_permuted = "permute" in str(node.target) and node.args[1] != sorted(node.args[1])
    is_matmul = any(name in str(node.target) for name in ("mm", "sum", "meshfuse"))
    return is_permuted or (not is_matmul and any(map(is_transposed, node.all_input_nodes)))


def copies_for_products(backend):
    """The copies of transposed floating-point tensors that are not returned."""
    copies = filter(is_transposed, backend.calls("clone") + backend.calls("copy"))
    inner = [node for node in copies if any(user.op != "output" for user in node.users)]
    return [node for node in inner if node.meta["val"].is_floating_point()]


@each_model
def test_eager_and_rewritten(path):
    (model, inputs), backend = loaded(path), Traced()
    assert_matches(model, path, inputs, 1e-4)
    assert_matches(torch.compile(model, backend=backend, fullgraph=True), path, inputs, 1e-4)
    assert not copies_for_products(backend)
    if path.stem.startswith("layer_norm"):
        assert backend.calls("norm_forward")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="set MESHFUSE_ONNX_MODELS to a folder")
def test_without_the_rules_there_are_copies():
    model, inputs = loaded(SAMPLES / "transpose_matmul_4d_fusion_invalid_default_perm.onnx")
    torch.compile(model, backend=(backend := Traced(rules=False)))(*inputs)
    assert copies_for_products(backend)


@slow
@each_model
def test_through_inductor(path):
    model, inputs = loaded(path)
    assert_matches(compile_for_real(model, fullgraph=True), path, inputs, 1e-4)
