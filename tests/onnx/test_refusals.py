"""Files that are damaged, too large or unsupported get one clear error."""

import contextlib
import random

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from support.onnx.graphs import assert_matches, floats, parse, save

from meshfuse.onnx import ModelError, load

ADD = "(float[4] x) => (float[4] y) { y = Add(x, w) }"


def refusal(folder, model):
    with pytest.raises(ModelError, match=r"^cannot load '.*model\.onnx': ") as caught:
        load(save(folder, model))
    return str(caught.value)


def graph(body, opset=17, **weights):
    return parse(f"(float[4] x) => (float[] y) {{ {body} }}", opset, **weights)


def test_one_error_lists_all_that_is_missing(tmp_path):
    body = """a = Det(x)  b = Det(a)  c = com.microsoft.MoE(b)  d = Cast<to=8>(c)
        e = Pad<mode="odd">(d, d)
        y = If(e) <then_branch = t () => (float[] p) { p = Bernoulli(x) },
                   else_branch = f () => (float[] q) { q = Gelu(x) }>"""
    assert refusal(tmp_path, graph(body)).endswith(
        "not supported: Bernoulli (opset 17), Cast with to=string (opset 17), Det (opset 17), "
        "Gelu (opset 17), Pad with mode='odd' (opset 17), com.microsoft.MoE (opset 1)"
    )


@pytest.mark.parametrize("opset", [6, 1000])
def test_opsets_out_of_range(tmp_path, opset):
    message = refusal(tmp_path, graph("y = Add(x, x)", opset))
    assert f"Add (opset {opset}). The importer reads opsets 9 to" in message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Neg(a)", "cyclic, at or before Add 'a', Neg 'y'"),
        ("y = Neg(y)", "cyclic"),
        (
            """y = If(x) <then_branch = t () => (float[] p) { p = Neg(y) },
                          else_branch = f () => (float[] q) { q = Neg(x) }>""",
            "cyclic",
        ),
        ("y = Neg(z)", "Neg 'y' reads 'z', which nothing defines"),
        ("z = Neg(x)", "nothing defines the output 'y'"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x)", "Add 'y' cannot have 1 inputs"),
        ("y = Where(x, , x)", "lacks its input number 2"),
        ("y = Concat(x)", "lacks the attribute 'axis'"),
        ('y = Softmax<axis="last">(x)', "attribute 'axis'"),
        (
            "c = Constant<value_ints=[1]>()  d = Constant<value_int=7>()  y = Gather(c, d)",
            "fails on",
        ),
        (
            "s = Constant<value_ints=[1000000, 1000000]>()  y = ConstantOfShape(s)",
            "limit of 16 GiB",
        ),
        ("s = Constant<value_ints=[1000000, 1000000, 1]>()  y = Expand(x, s)", "limit of 16 GiB"),
    ],
)
def test_malformed_graphs(tmp_path, body, message):
    assert message in refusal(tmp_path, graph(body))


def test_a_file_that_is_cut_anywhere(tmp_path):
    model = parse(ADD, w=floats(4))
    del model.opset_import[1:]
    whole = save(tmp_path, model).read_bytes()
    for length in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="truncated"):
            load(tmp_path / "cut.onnx")


def test_damaged_bytes_load_or_are_refused(tmp_path):
    body = """s = Shape(x)  c = Constant<value=int64[1] {2}>()  d = Mul(c, c)
        t = Concat<axis=0>(d, s)  e = Expand(x, t)  f = Cast<to=1>(e)
        g = Gelu<approximate="tanh">(f)  y = Gemm<alpha=2.0>(g, w)"""
    whole, choices = graph(body, 20, w=floats(4, 1)).SerializeToString(), random.Random(0)
    damages = {
        (choices.randrange(len(whole)), choices.choice([0, 1, 2, choices.randrange(256)]))
        for _ in range(2000)
    }
    loaded = 0
    for position, byte in sorted(each for each in damages if whole[each[0]] != each[1]):
        data = bytearray(whole)
        data[position] = byte
        (path := tmp_path / f"{position}-{byte}.onnx").write_bytes(data)
        with contextlib.suppress(ModelError):
            loaded += bool(load(path))
    assert 0 < loaded < len(damages) / 2


def test_what_is_not_a_file(tmp_path):
    with pytest.raises(ModelError, match="not a file"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.onnx")
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(ModelError, match="past the limit of 2 GiB"):
        load(tmp_path / "large.onnx")


@pytest.mark.parametrize(
    ("shape", "copies", "message"),
    [
        ([2**20, 2**20], 1, "tensor 'w' has shape [1048576, 1048576], past the limit of 16 GiB"),
        ([2**62, 2**62, 0], 1, "past the limit of 16 GiB"),
        ([2**32], 5, "past the limit of 64 GiB"),
        ([1] * 40, 1, "40 axes"),
        ([-4], 1, "negative size"),
        ([2**30], 1, "does not fit its shape"),
    ],
)
def test_declared_sizes(tmp_path, shape, copies, message):
    model = parse(ADD, w=floats(4))
    model.graph.initializer[0].dims[:] = shape
    model.graph.initializer.extend([model.graph.initializer[0]] * (copies - 1))
    assert message in refusal(tmp_path, model)


def test_an_input_past_the_limit(tmp_path):
    model = parse("(float[N, 100000000000] x) => (float[] y) { y = Neg(x) }")
    assert "input 'x' has shape [1, 100000000000], past the limit" in refusal(tmp_path, model)


@pytest.mark.parametrize(("last", "message"), [("Neg", "limit of 100,000"), ("local.F0", "cyclic")])
def test_functions_that_grow_or_recurse(tmp_path, last, message):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    calls = [f"local.F{n}" for n in range(1, 40)] + [last]
    functions = (
        f"{header} F{n}(p) => (r) {{ q = {f}(p) r = {f}(q) }}" for n, f in enumerate(calls)
    )
    model = parse("(float[4] x) => (float[] y) { y = local.F0(x) }" + " ".join(functions))
    assert message in refusal(tmp_path, model)


def with_external(location, **entries):
    model = parse(ADD, w=floats(4))
    [weight] = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return model


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse(ADD, w=floats(4)), path, save_as_external_data=True, size_threshold=0)
    assert len(list(tmp_path.iterdir())) == 2
    assert_matches(load(path), path, [torch.randn(4)])


def test_external_data_in_a_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    np.arange(6, dtype=np.float32).tofile(blobs / "data")
    (snapshot / "model.onnx").symlink_to(save(blobs, with_external("weights", offset=8)))
    (snapshot / "weights").symlink_to(blobs / "data")
    assert load(snapshot / "model.onnx")(torch.zeros(4))[0].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, way):
    (folder := tmp_path / "inside").mkdir()
    floats(4).tofile(outside := tmp_path / "weights")
    (folder / "link").symlink_to(outside)
    location = {"parent": "../weights", "absolute": outside, "link": "link"}[way]
    assert "outside the model's folder" in refusal(folder, with_external(location))


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent", {}, "'absent', is missing"),
        ("loop", {}, "'loop', is missing"),
        ("long" * 100, {}, "is missing"),
        ("weights", {"offset": 4}, "truncated"),
        ("weights", {"offset": "x"}, "not a number"),
        ("weights", {"length": 2**40}, "its shape needs 16"),
    ],
)
def test_external_data_that_does_not_fit(tmp_path, location, entries, message):
    floats(4).tofile(tmp_path / "weights")
    (tmp_path / "loop").symlink_to("loop")
    assert message in refusal(tmp_path, with_external(location, **entries))
