import dataclasses
import enum
import gc
import logging
import sys
import types
import weakref

import numpy as np
import pytest
from support.arraycontext.traces import DEVICE, Compiled, assert_equal, assert_like_numpy, ours

from meshfuse.arraycontext import functions
from meshfuse.arraycontext.program import Program, compile_trace, shrink, signature
from meshfuse.arraycontext.settings import is_input, key_of
from meshfuse.arraycontext.tracing import TracingError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 4))


def where(condition, then, otherwise):
    is_numpy = isinstance(then, np.ndarray)
    choose = np.where if is_numpy else lambda *a: functions.where(*a, device=DEVICE)
    return choose(condition, then, otherwise)


def concatenate(arrays):
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays)
    return functions.concatenate(*arrays, axis=0, device=DEVICE)


def test_a_number_is_an_input():
    def function(t, x):
        centre = 0.5 + t * np.array([1.0, 2.0])
        return [np.sin(t) * x + centre[1]]

    compiled = Compiled(function, 0.0, X)
    for t in (0.0, 0.1, 1e-300):
        assert_equal(*compiled(t, X), *function(t, X))


def test_a_python_number_keeps_single_precision():
    assert_like_numpy(lambda t, x: (2 * t + 1) * x, 0.1, X.astype(np.float32))


@pytest.mark.parametrize("function", [np.sin, np.negative, lambda t: np.maximum(t, 0)])
def test_numpys_function_of_a_number_is_in_double_precision(function):
    def scaled(t, x):
        return [function(t) * x]

    x = X.astype(np.float32)
    assert_equal(*Compiled(scaled, 0.7, x)(0.7, x), *scaled(0.7, x))


def filled_with(t, x):
    (x := x.copy()).fill(t)
    return x


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda n, x: x * 2**-n * n**-2, 3),
        (lambda t, x: x * ((t > 0) + (t > 1) - (t > 2) * (t > 3)), 1.5),
        (lambda t, x: x * (np.array([1.0, 2.0]) * (t * 1j).imag)[1], 0.5),
        (filled_with, 0.5),
    ],
)
def test_a_number_acts_as_in_python(function, number):
    assert_equal(*Compiled(lambda *a: [function(*a)], number, X)(number, X), function(number, X))


def test_a_choice_between_numbers_is_a_number():
    def function(t, x):
        ramp = functions.where(t < 1, t, 1.0, device=DEVICE)
        return list(np.arange(4.0) * ramp * x)

    assert_equal(np.array(Compiled(function, 0.5, X)(0.5, X)), [at / 2 * X for at in range(4)])


def test_a_number_comes_back_as_one():
    for t in (0.5, np.float32(0.5), 1, np.array(0.5)):
        program = Program(lambda given: [given[0] + 1, given[0] > 0], [t], DEVICE, shrink)
        assert [(type(each), each) for each in program([t])] == [
            (type(each), each) for each in (t + 1, t > 0)
        ]


def test_choices_are_settings():
    assert not any(map(is_input, [True, np.True_, enum.IntEnum("Flux", "upwind").upwind, "a", X]))
    assert all(map(is_input, [1, 0.5, np.float32(1), np.array(0.5), ours(X)]))


@dataclasses.dataclass(frozen=True)
class Setting:
    value: object


def test_settings_share_a_key_only_if_they_act_alike():
    def keys():
        values = [0.0, -0.0, float("nan"), 1, 1.0, True, None, (1,), [1], {"a": 1}, X[0], X[1]]
        return [key_of(Setting(value)) for value in values]

    assert keys() == keys()
    assert len(set(keys())) == len(keys())


def test_a_setting_that_has_changed_has_another_key():
    model = type("Model", (), {})()
    model.itself, model.source, model.gas = model, ours(X), types.SimpleNamespace(gamma=1.4)
    keys = [key_of(model)]
    model._cache = 1
    assert key_of(model) == keys[0]
    model.gas.gamma = 1.3
    keys.append(key_of(model))
    model.source += 1
    assert len({*keys, key_of(model)}) == 3


def test_the_signature_tells_apart_what_one_program_cannot_take():
    leaves = [ours(X), ours(X[1:]), ours(X.astype(np.float32)), 1, 1.0, np.float32(1)]
    assert len({signature([leaf]) for leaf in leaves}) == len(leaves)
    assert signature([ours(X), 1.0]) == signature([ours(2 * X), 2.0])


def test_work_on_constants_is_done_once_and_stays_usable():
    metric, memo = ours(X), []

    def function(x):
        memo.append(np.exp(metric))
        return [x / np.exp(metric) + x / np.exp(metric), memo[0]]

    compiled = Compiled(function, X)
    assert compiled.traced == ["truediv", "add"]
    assert_equal(memo[0].to_numpy(), np.exp(X))
    assert_equal(compiled(X + 1)[0], 2 * (X + 1) / np.exp(X))
    assert_equal(compiled(X + 1)[1], np.exp(X))
    assert len(memo) == 1


def test_tracing_keeps_no_intermediate_constant_alive():
    def function(x):
        scratch = np.exp(ours(X))
        watch, result = weakref.ref(scratch.value), scratch + 1
        del scratch
        gc.collect(0)
        assert watch() is None
        return [x * result]

    assert_equal(*Compiled(function, X)(X), X * (np.exp(X) + 1))


def test_results_may_repeat_or_be_arguments():
    results = Compiled(lambda x, unused: [x, 2 * x, 2 * x], X, X)(X + 1, X)
    for result, factor in zip(results, (1, 2, 2), strict=True):
        assert_equal(result, factor * (X + 1))


def test_inductor_takes_the_graph():
    """Products alone, for which it has no C++ to build."""
    matrix = ours(X)
    compiled = Compiled(
        lambda x: [functions.einsum("ij,ej->ei", [matrix, x], DEVICE)], X, backend=compile_trace
    )
    assert_equal(*compiled(X + 1), (X + 1) @ X.T)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inductor_keeps_the_digits_of_quotients_and_of_small_arguments(dtype):
    def function(t, x, y):
        return [t // 0.1 + 0 * y, x // y, x % y, np.expm1(x), np.arctanh(x)]

    sizes = [0, 1e-17, 1e-9, 0.1, 0.5, 1, 1.5, 30, np.inf, np.nan]
    x, y = (each.astype(dtype) for each in np.meshgrid(*[np.outer(sizes, [1, -1]).ravel()] * 2))
    results = Compiled(function, 1.0, x, y, backend=compile_trace)(1.0, x, y)
    with np.errstate(all="ignore"):
        for result, expected in zip(results, function(1.0, x, y), strict=True):
            np.testing.assert_allclose(result, expected, rtol=8 * np.finfo(dtype).eps)
        for result, expected in zip(results[1:3], np.divmod(x, y), strict=True):
            assert_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


def add_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0, 0] > 0 else -x, "a branch needs the data"),
        (lambda x: x * float(x[0, 0]), "conversion to a Python number"),
        (lambda x: x[x > 0], "Boolean mask"),
        (lambda x: x[: x[0, 0].astype(int)], "a count or an index"),
        (add_in_place, "changed an argument"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(function, message):
    with pytest.raises(TracingError, match=message):
        Compiled(lambda x: [function(x)], X)


def test_an_array_that_escapes_is_refused():
    kept = []
    Compiled(lambda x: kept.append(2 * x) or [x], X)
    for use in (lambda: -kept[0], kept[0].to_numpy, lambda: Compiled(lambda x: [x + kept[0]], X)):
        with pytest.raises(TracingError, match="return it from the function"):
            use()


def boundaries(lengths):
    """As grudge does: restrict each field, compute fluxes, and lift each to all faces."""
    faces = RANDOM.permutation(64)
    sides = []
    for length in lengths:
        own, faces = faces[:length], faces[length:]
        back = np.zeros(64, int)
        back[own] = np.arange(length)
        picks = RANDOM.integers(6, size=(length, 1)), RANDOM.integers(4, size=(length, 3))
        sides.append((picks, RANDOM.normal(size=(length, 1)), back, np.isin(range(64), own)))

    def function(*fields):
        convert = (lambda array: array) if isinstance(fields[0], np.ndarray) else ours
        totals = [0] * len(fields)
        for picks, normal, back, is_own in sides:
            traces, normal = [field[picks] for field in fields], convert(normal)
            speed = np.sqrt(sum(trace * trace for trace in traces))
            for at, trace in enumerate(traces):
                flux = np.sin(trace * normal) * speed + np.exp(trace) / (1 + speed)
                totals[at] = totals[at] + where(is_own[:, None], flux[back], 0)
        return totals

    return function


def test_the_graph_does_not_grow_with_the_boundaries(caplog):
    fields, sizes = [RANDOM.normal(size=(6, 4)) for _ in range(5)], []
    for lengths in ([4, 4, 4], [5, 1, 7, 7, 2, 9, 3]):
        function = boundaries(lengths)
        with caplog.at_level(logging.INFO, "meshfuse"):
            compiled = Compiled(function, *fields)
        for result, expected in zip(compiled(*fields), function(*fields), strict=True):
            assert_equal(result, expected)
        sizes.append((len(compiled.traced), len(compiled.rewritten)))
    assert sizes[1][0] > 2 * sizes[0][0]
    assert sizes[1][1] == sizes[0][1] < sizes[0][0] / 2
    assert "test_program.py" in caplog.text


def test_a_chain_of_moves_is_one_gather():
    rows, again = np.array([4, 0, 0, 2, 5]), np.array([[1, 0], [2, 2]])
    compiled = assert_like_numpy(lambda x: x.T[1:].T[rows].reshape(3, 5)[again], X)
    assert [name for name in compiled.rewritten if name != "reshape"] == ["_unsafe_index.Tensor"]


def test_terms_that_overlap_are_still_added():
    rows, mask = np.array([4, 0, 1]), np.array([[True], [False], [True]])
    compiled = assert_like_numpy(lambda x: where(mask, x[rows], 0) + x[rows[::-1]], X)
    assert "add" in compiled.rewritten


@pytest.mark.parametrize("seed", range(40))
def test_random_moves_give_numpys_results(seed):
    def function(x, y):
        random, pool = np.random.default_rng(seed), [x, y, x * y]
        for _ in range(12):
            a, b = (pool[at] for at in random.integers(len(pool), size=2))
            rows = [random.integers(len(each), size=6) for each in (a, b)]
            mask = random.random((6, 1)) < random.choice([0, 0.5, 1])
            other = ~mask if random.random() < 0.7 else random.random((6, 1)) < 0.5
            pool.append(
                [
                    a[rows[0]],
                    a[:, ::-1],
                    a.T.reshape(-1, 4),
                    concatenate([a[rows[0]], b[rows[1]], b]),
                    where(mask, a[rows[0]], 0) + where(other, b[rows[1]], 0),
                    where(mask, a[rows[0]], 1.0),
                    a * 3,
                ][random.integers(7)]
            )
        return pool[-4:]

    y = np.where(X > 1, np.nan, X + 9)  # what a mask hides must not leak
    for result, expected in zip(Compiled(function, X, y)(X, y), function(X, y), strict=True):
        assert_equal(result, expected)


def test_an_old_arraycontext_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "arraycontext", types.ModuleType("arraycontext"))
    with pytest.raises(ImportError, match="needs a current arraycontext"):
        from meshfuse.arraycontext import TorchArrayContext  # noqa: F401
