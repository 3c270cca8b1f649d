"""Small ONNX files, and ONNX Runtime as the reference."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper, parser

from meshfuse.onnx import load

SAMPLES = Path(os.environ.get("MESHFUSE_ONNX_MODELS", Path(__file__).parents[4] / "shared/onnx"))


def parse(text, opset=17, **weights):
    """A graph in ONNX's own syntax, without its name; `weights` become initialisers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def save(folder, model):
    path = folder / "model.onnx"
    path.unlink(missing_ok=True)  # overwriting makes some file systems wait for the disk
    path.write_bytes(model.SerializeToString())
    return path


def floats(*shape):
    return torch.randn(shape).numpy()


def from_runtime(path, inputs):
    """With its optimiser off, which gets some products wrong."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    feed = {name: x.cpu().numpy() for name, x in zip(names, inputs, strict=True)}
    return [torch.from_numpy(np.asarray(y)) for y in session.run(None, feed)]


def assert_matches(function, path, inputs, tolerance=1e-5):
    with torch.no_grad():
        results = function(*inputs)
    assert isinstance(results, tuple)
    for result, expected in zip(results, from_runtime(path, inputs), strict=True):
        limits = {"rtol": tolerance, "atol": tolerance} if expected.is_floating_point() else {}
        if expected.dtype == torch.float16:  # which it computes in float32, skipping even a Cast
            limits = {"rtol": 0, "atol": 2e-3 * float(expected.abs().max()) + 2**-24}
        torch.testing.assert_close(result.cpu(), expected, **limits)


class Counting:
    """A backend that keeps the graphs that it hands to another, or runs as they are."""

    def __init__(self, backend=None):
        self.graphs, self.backend = [], backend

    def __call__(self, module, inputs):
        compiled = self.backend(module, inputs) if self.backend else module.forward
        self.graphs.append(module)
        return compiled


def assert_one_graph(path, *calls):
    """Eagerly and compiled, each call matches; and all of them share a graph."""
    model, backend = load(path), Counting()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for inputs in calls:
        assert_matches(model, path, inputs)
        assert_matches(compiled, path, inputs)
    assert len(backend.graphs) == 1
    return backend.graphs[0]


def random_inputs(path, size=5):
    inputs = []
    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    for kind in (value.type.tensor_type for value in graph.input if value.name not in weights):
        shape = [d.dim_value or size for d in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = floats(*shape) if dtype.kind == "f" else torch.randint(-9, 10, shape).numpy()
        inputs.append(torch.from_numpy(values.astype(dtype)))
    return inputs
