"""Shape arithmetic stays on the host: each model is one graph, for any batch and length."""

import numpy as np
import pytest
import torch
from support.onnx.graphs import assert_matches, assert_one_graph, floats, parse, save

from meshfuse.onnx import ModelError, load

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "last": np.int64(-1),
    "at0": np.array([0]),
    "at1": np.array([1]),
    "at2": np.array([2]),
    "free": np.array([-1]),
    "never": np.array([-(2**63) + 1]),
    "pairs": np.array([-1, 2]),
}
SIZES = "s = Shape(x) n = Gather(s, zero) l = Gather(s, one) "
SIZES += "nv = Unsqueeze(n, at0) lv = Unsqueeze(l, at0)"
BODIES = {
    "merged axes": "m = Mul(nv, lv) t = Concat<axis=0>(m, free) y = Reshape(x, t)",
    "a product": """
        p = Slice(s, at0, at2) m = ReduceProd(p) t = Concat<axis=0>(free, m) y = Reshape(x, t)""",
    "kept axes": "t = Constant<value_ints=[0, 0, 2, -1]>() y = Reshape(x, t)",
    "a size": "c = Size(x) t = Unsqueeze(c, at0) y = Reshape(x, t)",
    "split and reversed": "a, b, c = Split(s) t = Concat<axis=0>(c, b, a) y = Reshape(x, t)",
    "half": "h = Div(lv, at2) y = Slice(x, at0, h, at1)",
    "a remainder": "h = Mod(lv, at2) k = Sub(lv, h) y = Slice(x, at0, k, at1)",
    "the last row": "i = Sub(l, one) y = Gather<axis=1>(x, i)",
    "backwards": "y = Slice(x, free, never, at1, free)",
    "a table's first rows": "p = Slice(table, at0, lv, at0) y = Add(x, p)",
    "positions": "r = Range(zero, l, one) p = Gather(table, r) y = Add(x, p)",
    "a length as a scale": "f = Cast<to=1>(l) r = Sqrt(f) y = Div(x, r)",
    "a shape as data": "f = Cast<to=1>(s) t = ReduceSum(x) y = Mul(f, t)",
    "a maximum": "m = Max(nv, lv) t = Concat<axis=0>(m, at2) y = ConstantOfShape(t)",
    "tiles": "t = Concat<axis=0>(at1, nv, at1) y = Tile(x, t)",
    "expand, as exported": """
        t = Concat<axis=0>(at2, free, lv, free) r = Shape(t)
        ones = ConstantOfShape<value=int64[1] {1}>(r) minus = Mul(ones, last)
        keeps = Equal(t, minus) u = Where(keeps, ones, t) y = Expand(x, u)""",
    "pad, as exported": """
        given = Concat<axis=0>(at0, at1, nv, at0) z = ConstantOfShape<value=int64[1] {0}>(at2)
        all = Concat<axis=0>(given, z) p = Reshape(all, pairs) q = Slice(p, free, never, at0, free)
        r = Transpose<perm=[1, 0]>(q) t = Reshape(r, free) y = Pad(x, t)""",
    "resize, as exported": """
        f = Cast<to=1>(lv) k = Constant<value_floats=[1.5]>() g = Mul(f, k) h = Floor(g)
        i = Cast<to=7>(h) w = Shape<start=2>(x) t = Concat<axis=0>(nv, i, w)
        y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric">(x, , , t)""",
    "a branch on the shape": """
        w = Gather(s, last) c = Equal(w, one)
        t = If(c) <then_branch = a () => (int64[] p) { p = Identity(s) },
                   else_branch = b () => (int64[] q) { q = Concat<axis=0>(nv, free) }>
        y = Reshape(x, t)""",
}


def with_sizes(folder, body):
    text = f"(float[N, L, 4] x) => (float[] y) {{ {SIZES} {body} }}"
    return save(folder, parse(text, table=floats(64, 4), **CONSTANTS))


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_one_graph_for_all_sizes(tmp_path, body):
    calls = [(torch.randn(batch, length, 4),) for batch, length in ((3, 7), (5, 13))]
    path = with_sizes(tmp_path, body)
    graph = assert_one_graph(path, *calls)
    assert "tolist" not in graph.code
    assert_matches(load(path), path, (torch.randn(1, 2, 4),))


@pytest.mark.parametrize(
    "body",
    [
        "k = Constant<value_float=0.7>() f = Cast<to=1>(l) g = Mul(f, k) y = Floor(g)",
        "m = Neg(l) q = Div(m, n) y = Cast<to=1>(q)",
        "m = Neg(l) a = Mod(m, n) b = Mod<fmod=1>(m, n) c = Mul(a, b) y = Cast<to=1>(c)",
        "z = Sub(l, l) f = Cast<to=1>(z) y = Reciprocal(f)",
        "big = Pow(l, n) b = Cast<to=3>(big) y = Cast<to=1>(b)",
        "a = Less(n, l) b = Not(a) c = Or(a, b) d = And(c, a) y = Cast<to=1>(d)",
        "r = Range(l, n, last) t = Tile(r, at2) m = ReduceMin(t) y = ConstantOfShape(m)",
        """e = Expand(l, at2) m = ReduceSum(e) q = Squeeze(m) v = Unsqueeze(q, at0)
           y = ConstantOfShape(v)""",
        "f = CastLike(s, x) g = Ceil(f) y = Abs(g)",
    ],
)
def test_the_hosts_arithmetic_is_that_of_the_dtypes(tmp_path, body):
    path = with_sizes(tmp_path, body)
    assert_matches(load(path), path, (torch.randn(3, 10, 4),))


def test_a_shape_that_is_data_breaks_the_graph_and_still_runs(tmp_path):
    path = save(tmp_path, parse("(float[N] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"))
    compiled = torch.compile(load(path), backend="eager")
    for shape in ([2, 6], [4, 3]):
        assert_matches(compiled, path, (torch.randn(12), torch.tensor(shape)))


def test_shape_arithmetic_has_a_limit(tmp_path):
    doubling = " ".join(f"s{n + 1} = Concat<axis=0>(s{n}, s{n})" for n in range(60))
    text = f"(float[N] x) => (int64[] s60) {{ s0 = Shape(x) {doubling} }}"
    with pytest.raises(ModelError, match="past the limit of 4096"):
        load(save(tmp_path, parse(text)))(torch.ones(1))
