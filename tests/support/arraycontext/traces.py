"""Tracing functions of NumPy arrays, with a backend that rewrites the graph and builds no code."""

import numpy as np

from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.group import choose_device
from meshfuse.arraycontext.program import Program, shrink

DEVICE = choose_device(None)


def ours(value):
    return TorchArray.from_numpy(value, DEVICE) if isinstance(value, np.ndarray) else value


class Compiled:
    def __init__(self, function, *arguments, comm=None, backend=shrink):
        def keep(trace):
            self.traced = self._calls(trace)
            compiled = backend(trace)
            self.rewritten = self._calls(trace)
            return compiled

        self.traced = self.rewritten = []
        leaves = list(map(ours, arguments))
        self.program = Program(lambda inputs: function(*inputs), leaves, DEVICE, keep, comm)

    @staticmethod
    def _calls(trace):
        nodes = (node for node in trace.graph.nodes if node.op.startswith("call"))
        return [getattr(node.target, "__name__", node.target) for node in nodes]

    def __call__(self, *arguments):
        return [result.to_numpy() for result in self.program(list(map(ours, arguments)))]


def assert_equal(result, expected):
    expected = np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    tolerance = 50 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def assert_like_numpy(function, *arguments, reference=None):
    """Both eager and traced."""
    with np.errstate(all="ignore"):
        expected = (reference or function)(*arguments)
    assert_equal(function(*map(ours, arguments)).to_numpy(), expected)
    compiled = Compiled(lambda *inputs: [function(*inputs)], *arguments)
    assert_equal(*compiled(*arguments), expected)
    return compiled
