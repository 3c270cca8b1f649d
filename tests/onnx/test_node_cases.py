"""The cases that define each operator, from `onnx.backend.test`."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from support import assert_accurate, slow
from support.onnx.graphs import from_runtime, save

from meshfuse.onnx import ModelError, load
from meshfuse.onnx.operators import OPERATORS
from meshfuse.onnx.operators.table import Role
from meshfuse.onnx.reading import graphs_in, read_tensor
from meshfuse.onnx.support import STRUCTURAL, operator_name

# What PyTorch has no dtype for, and inputs or outputs that are not tensors.
BEYOND_PYTORCH = re.compile(r"type (u?int[24]|float[46]|string)|the (sequence|optional) ")


def as_tensor(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return read_tensor(value if is_proto else numpy_helper.from_array(np.asarray(value)), None)


def assert_close(results, expected, case):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.is_floating_point():
            rtol = max(case.rtol, 2**-6 * (wanted.dtype == torch.bfloat16))  # as ONNX's runner
            pair = result.double(), wanted.double()
            torch.testing.assert_close(*pair, rtol=rtol, atol=case.atol, equal_nan=True)
        else:
            assert result.tolist() == wanted.tolist()


def kept_elements_are_scaled(path, inputs, expected, case):
    """The stored result is a draw of NumPy's generator."""
    x, ratio, _ = inputs
    y, *mask = load(path)(*inputs)
    torch.testing.assert_close(y, x * (y != 0) / (1 - ratio))
    assert abs((y == 0).float().mean() - ratio) < 0.25
    assert all(torch.equal(kept, y != 0) for kept in mask)


def zeros_and_ones(path, inputs, expected, case):
    """The stored result is a draw of NumPy's generator."""
    [y] = load(path)(*inputs)
    assert (y.dtype, y.shape) == (expected[0].dtype, expected[0].shape)
    assert set(y.tolist()) == {0, 1}


def as_the_reference_computes(path, inputs, expected, case):
    """The graph takes log(1 + tiny) in a dtype that rounds the sum to 1: ONNX's evaluator fails."""
    results = ReferenceEvaluator(case.model).run(None, {"x": inputs[0].numpy()})
    assert_close(load(path)(*inputs), map(as_tensor, results), case)


def as_accurate_as_stored(path, inputs, expected, case):
    """The stored result has NumPy's roundings to float16, and the tolerance is one of them."""
    exact = load(path).double()(*(x.double() for x in inputs))
    torch.testing.assert_close(exact[0].half(), expected[0], rtol=2e-3, atol=0)
    assert_accurate(load(path)(*inputs), expected, exact, eps=0)


def as_the_runtime_computes(path, inputs, expected, case):
    """The stored mean counts what a window has past the padding. No runtime's does."""
    assert_close(load(path)(*inputs), from_runtime(path, inputs), case)


OTHER_JUDGES = {
    r"test_bernoulli.*_expanded": zeros_and_ones,
    r"test_training_dropout(_default)?(_mask)?": kept_elements_are_scaled,
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?": as_the_reference_computes,
    r"test_attention_4d_(fp16|causal_fp16|causal_fp16_expanded)": as_accurate_as_stored,
    r"test_averagepool_3d_dilations_large_.*_is_1_ceil_mode_is_True": as_the_runtime_computes,
}


def operators_of(model):
    return {operator_name(node) for graph in graphs_in(model.graph) for node in graph.node}


@functools.cache
def our_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [case for case in cases if operators_of(case.model) <= {*OPERATORS, *STRUCTURAL}]


def each_case(folder):
    """With its file, its module, and its inputs and expected outputs."""
    for case in our_cases():
        path = save(folder, case.model)
        try:
            model = load(path)
        except ModelError as error:
            if BEYOND_PYTORCH.search(str(error)):
                continue
            raise
        [(inputs, expected)] = case.data_sets
        yield case, path, model, [*map(as_tensor, inputs)], [*map(as_tensor, expected)]


def judge_of(case):
    return next((j for name, j in OTHER_JUDGES.items() if re.fullmatch(name, case.name)), None)


def test_every_case_of_our_operators(tmp_path):
    """As one test, since collecting the cases takes seconds."""
    passed, failures, covered = 0, {}, set()
    for case, path, model, inputs, expected in each_case(tmp_path):
        covered |= operators_of(case.model)
        try:
            if judge := judge_of(case):
                judge(path, inputs, expected, case)
            else:
                assert_close(model(*inputs), expected, case)
                passed += 1
        except AssertionError as error:
            failures[case.name] = str(error)
    print(f"{passed} cases match their stored results")
    assert not failures
    assert passed >= 700
    defined = {name for name in OPERATORS if onnx.defs.has(name)}
    assert defined - covered <= {"RandomNormal", "RandomNormalLike", "RandomUniform"}  # no cases


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_operator_compiles_whole(tmp_path, dynamic):
    """With constants for the inputs that are read as numbers, as exporters write them."""
    for case, _, _, inputs, _ in each_case(tmp_path):
        node, *others = case.model.graph.node
        if others or judge_of(case) or node.op_type in ("If", "Constant", "Compress", "NonZero"):
            continue
        form, proto = OPERATORS[node.op_type].main, onnx.ModelProto()
        proto.CopyFrom(case.model)
        roles = {name: form.input(position).role for position, name in enumerate(node.input)}
        arguments = []
        for value, x in zip(case.model.graph.input, inputs, strict=True):
            if roles.get(value.name) in (Role.NUMBER, Role.NUMBERS) or node.op_type == "Range":
                if x.dtype == torch.bfloat16:
                    x = x.float()
                proto.graph.initializer.append(numpy_helper.from_array(x.numpy(), value.name))
            else:
                arguments.append(x)
        torch.compiler.reset()
        model = load(save(tmp_path, proto))
        compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=dynamic)
        results = ([y.double() for y in call(*arguments)] for call in (compiled, model))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, equal_nan=True, msg=case.name)
