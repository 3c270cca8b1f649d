"""`meshfuse onnx`, and the suite of `meshfuse bench onnx`."""

import numpy as np
import onnx
import pytest
import torch
from support import DEVICE
from support.onnx.graphs import floats, from_runtime, parse, save
from typer.testing import CliRunner

from meshfuse.archives import write_archive
from meshfuse.bench import onnx as suite
from meshfuse.bench.job import Job
from meshfuse.bench.onnx_encoder import Sizes, encoder
from meshfuse.cli.app import app

LOOKUP = """(float[N, 4] x, int64[N] self) => (float[] file) {
    rows = Gather(table, self)  file = Add(x, rows)
}"""
PRODUCT = """(float[2, M, 3, 40] a, float[2, 40, 3, 40] b) => (float[] y) {
    p = Transpose<perm=[0, 2, 1, 3]>(a)  q = Transpose<perm=[0, 2, 3, 1]>(b)  y = MatMul(p, q)
}"""
SMALL = Sizes(1, 32, 2, 64, 100, 64)


def invoke(*arguments):
    return CliRunner().invoke(app, ["onnx", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def backends(monkeypatch):
    """Those that are asked for. No code is built."""
    compile_with, names = torch.compile, []

    def quickly(function, backend="inductor", options=None, **settings):
        names.append(backend)
        return compile_with(function, backend="eager", **settings)

    monkeypatch.setattr(torch, "compile", quickly)
    return names


def run(folder, *options, text=LOOKUP, **arrays):
    path = save(folder, parse(text, table=floats(6, 4)))
    with (folder / "in.npz").open("wb") as file:
        np.savez(file, **arrays)
    return invoke(
        "run", path, "--input", folder / "in.npz", "--output", folder / "out.npz", *options
    )


@pytest.mark.parametrize(("options", "asked"), [((), ["meshfuse"]), (("--no-compile",), [])])
def test_run(tmp_path, backends, options, asked):
    x, rows = floats(3, 4), np.array([5, 0, -2])
    result = run(tmp_path, *options, x=np.asfortranarray(x).astype(">f4"), self=rows)
    assert (result.exit_code, result.output, backends) == (0, "Wrote 'file' [3, 4].\n", asked)
    [expected] = from_runtime(tmp_path / "model.onnx", [torch.tensor(x), torch.tensor(rows)])
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], expected, rtol=1e-6)


def test_bfloat16_travels_as_float32(tmp_path):
    text = "(bfloat16 x) => (bfloat16 y) { y = Neg(x) }"
    assert run(tmp_path, "--no-compile", text=text, x=np.float32(1.5)).exit_code == 0
    assert np.load(tmp_path / "out.npz")["y"].tolist() == -1.5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": floats(1, 4)}, "the model has no input 'y'"),
        ({"x": np.ones((1, 4))}, "input 'x' must have dtype float32, got float64"),
        ({"x": np.array(["text"])}, "which no model takes"),
        ({"x": np.array([None])}, "as a .npz archive"),
        ({"x": floats(1, 5)}, "must have shape ['N', 4], got [1, 5]"),
        ({"self": np.array([6])}, "Gather 'rows' fails on these inputs: index 6 is out of bounds"),
        ({"x": floats(2, 4), "self": np.arange(3)}, "Add 'file' fails on these inputs"),
    ],
)
def test_wrong_inputs_leave_the_old_output(tmp_path, arrays, message):
    (tmp_path / "out.npz").write_text("old")
    result = run(tmp_path, "--overwrite", **{"x": floats(1, 4), "self": np.array([0])} | arrays)
    assert result.exit_code == 1
    assert message in result.output
    assert (tmp_path / "out.npz").read_text() == "old"


def test_only_a_result_of_the_same_files_is_replaced_without_overwrite(tmp_path):
    arrays, output = {"x": floats(1, 4), "self": np.array([0])}, tmp_path / "out.npz"
    write_archive(output, {"file": [42]})  # a reference that has the output's name
    assert "give --overwrite" in run(tmp_path, "--no-compile", **arrays).output
    assert np.load(output)["file"] == 42
    assert run(tmp_path, "--no-compile", "--overwrite", **arrays).exit_code == 0
    assert run(tmp_path, "--no-compile", **arrays | {"x": floats(2, 4)}).exit_code == 0
    other = (tmp_path / "model.onnx").rename(tmp_path / "other.onnx")
    result = invoke("run", other, "--input", tmp_path / "in.npz", "--output", output)
    assert "no result of this model and input" in result.output
    assert np.load(output)["file"].shape == (2, 4)


@pytest.mark.parametrize("name", ["m.onnx", "weights", "in.npz"])
def test_no_input_is_replaced(tmp_path, name):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(parse(LOOKUP, table=floats(6, 4)), tmp_path / "m.onnx", **external)
    np.savez(tmp_path / "in.npz", x=floats(1, 4))
    before, files = (tmp_path / name).read_bytes(), ("--input", tmp_path / "in.npz")
    result = invoke("run", tmp_path / "m.onnx", *files, "--output", tmp_path / name, "--overwrite")
    assert (result.exit_code, "it is the input" in result.output) == (1, True)
    assert (tmp_path / name).read_bytes() == before


def test_explain_counts_transposes_and_products(tmp_path):
    output = invoke("explain", save(tmp_path, parse(PRODUCT)), "--size", "M=50", "--force").output
    assert "Inputs: 'a' [2, 50, 3, 40], 'b' [2, 40, 3, 40]." in output
    assert "matmul  applied  1      <onnx>:3" in output
    assert "Transposes: 2 before, 0 after.\nProducts: 1 before, 1 after." in output


def test_explain_an_encoder(tmp_path):
    output = invoke("explain", save(tmp_path, encoder(SMALL, np.float16))).output
    assert "Transposes: 4 before, 0 after.\nProducts: 8 before, 5 after." in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "K=3"], "no input has the free size 'K'; there are ['M']"),
        (["--size", "M=3", "--size", "M=4"], "two sizes"),
        (["--input", "a.npz", "--input", "b.npz"], "given 2 times"),
        (["--size", "M"], "expected NAME=N"),
        (["--size", "M=1000000000000"], "past the limit of 16 GiB"),
        (["--input", "absent.npz"], "cannot read 'absent.npz'"),
        (["--input", "absent.npz", "--size", "M=3"], "made-up inputs"),
    ],
)
def test_explain_refuses(tmp_path, options, message):
    result = invoke("explain", save(tmp_path, parse(PRODUCT)), *options)
    assert result.exit_code
    assert message in result.output


def test_an_unsupported_model_is_one_line(tmp_path):
    path = save(tmp_path, parse("(float[2, 2] x) => (float[] y) { y = Det(x) }"))
    result = invoke("explain", path)
    assert result.exit_code == 1
    assert result.output.endswith("not supported: Det (opset 17)\n")
    assert result.output.count("\n") == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Reshape(x, half)", "Reshape 'y' fails on these inputs"),
        ("y = Slice(x, zero, zero, zero, zero)", "Slice 'y' fails on these inputs: slice step"),
        ("y = Unsqueeze(zero, half)", "Unsqueeze 'y' fails on its constant inputs"),
        ("s = Shape(x)  y = Concat<axis=0>(s, row)", "the shapes [[2], [1, 2]] do not join"),
        ("s = Shape(x)  y = Pow(s, huge)", "does not fit 64 bits"),
    ],
)
def test_a_node_that_cannot_run_is_named(tmp_path, body, message):
    constants = {"half": np.float32([0.5]), "zero": [0], "row": [[1, 2]], "huge": [10**12]}
    arrays = {name: np.array(value) for name, value in constants.items()}
    model = parse(f"(float[2, 3] x) => (float[] y) {{ {body} }}", **arrays)
    result = invoke("explain", save(tmp_path, model))
    assert result.exit_code == 1
    assert message in result.output


def test_the_suites_cases(tmp_path, backends, monkeypatch):
    monkeypatch.setattr(suite, "SECONDS_A_ROUND", 0.01)
    assert suite.imported_encoder(SMALL, 2, 16, DEVICE, Job()).accurate
    result = suite.beside_runtime(save(tmp_path, encoder(SMALL, np.float32)), 2, 16, Job())
    assert result.accurate
    assert set(result.figures["milliseconds"]) == {"eager", "stock", "ours", "ORT"}
    assert backends == ["inductor", "meshfuse"] * 2
