import operator
from functools import partial

import numpy as np
import pytest
from support.arraycontext.traces import DEVICE, assert_equal, assert_like_numpy, ours

from meshfuse.arraycontext import functions
from meshfuse.arraycontext.array import TorchArray
from meshfuse.arraycontext.elementwise import UFUNCS

RANDOM = np.random.default_rng(0)
FLOATS = np.array([-2.5, -0.3, 0.0, 0.4, 1.5, 7.0, np.inf, np.nan])
INTEGERS = np.array([-7, -2, 1, 2, 3, 4, 5, 6])
BLOCK = RANDOM.normal(size=(4, 5, 6))


def test_every_ufunc_is_numpys():
    for ufunc in sorted(UFUNCS, key=str):
        takes_floats = any(loop.startswith("d") for loop in ufunc.types)
        values = FLOATS if takes_floats else abs(INTEGERS)
        assert_like_numpy(ufunc, *(values, np.roll(values, 3))[: ufunc.nin])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32, np.float64, np.complex64])
def test_dtypes_promote_as_in_numpy(dtype):
    array = abs(INTEGERS).astype(dtype)
    others = [3, 1, 0.1, 2j, np.float64(0.1), np.int16(2), np.array(0.1), INTEGERS.astype("f4")]
    for other in others:
        for function in (operator.add, operator.mul, operator.truediv, operator.eq):
            assert_like_numpy(function, array, other)
            assert_like_numpy(function, other, array)


def test_functions_of_integers_are_in_double_precision():
    for function in (np.sqrt, np.sign, lambda x: x**0.5, lambda x: 2.0**x, lambda x: x // 2):
        assert_like_numpy(function, INTEGERS)


@pytest.mark.parametrize("shift", [operator.lshift, operator.rshift])
def test_integers_are_shifted(shift):
    assert_like_numpy(shift, INTEGERS, 2)
    assert_like_numpy(shift, 1000, abs(INTEGERS))


def test_a_short_integer_is_compared_with_any_number():
    assert_like_numpy(operator.lt, INTEGERS.astype(np.int8), 256)
    assert_like_numpy(operator.eq, INTEGERS.astype(np.uint8), -2)


def test_truth_values_are_their_own_magnitude():
    assert_like_numpy(lambda x: np.floor(abs(x > 0)), FLOATS, reference=lambda x: x > 0)


def test_the_sign_of_zero_by_division_is_one():
    """Only where both sides are the same array."""
    signs = np.array([-1, -1, 1, 1, 1, 1, np.nan, np.nan])
    assert_like_numpy(lambda x: x / abs(x), FLOATS, reference=lambda _: signs)
    assert_like_numpy(lambda x, y: x / abs(y), FLOATS, FLOATS)


ROWS, COLUMNS = np.array([[3], [0], [-1]], np.int8), np.array([[1, 4], [0, 0], [2, 3]], np.int32)
KEYS = [
    2,
    np.int8(-1),
    (slice(1, 3), None, ..., -2),
    (..., slice(None, None, -2)),
    (slice(2, 0, -1), slice(9, 2), slice(-2, None, -1)),
    slice(0, 3, -1),
    ROWS,
    (ROWS, COLUMNS),
    (slice(None), COLUMNS, ROWS),
    (1, slice(None), COLUMNS),  # the number counts as an array, so the arrays' axes go first
    (ROWS, ..., 2),
    [0, 2],
    np.array([True, False, True, True]),
    (BLOCK[..., 0] > 0, slice(None, None, -1)),
    np.zeros(0, int),
    [],
    (0, ..., True),
    (np.array(1), ..., [1]),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_is_numpys(key):
    assert_like_numpy(lambda x: x[key], BLOCK)


def test_an_index_may_be_an_argument():
    assert_like_numpy(lambda x, rows, columns: x[rows, columns], BLOCK, ROWS, COLUMNS)


def test_shapes_change_as_in_numpy():
    for function in (
        lambda x: x.reshape(-1, np.int64(3)),
        lambda x: x.reshape((10, 12), order="F"),
        lambda x: x.T.ravel(),
        lambda x: x.transpose(1, 0, 2).astype(np.float32),
        lambda x: (x * (1 + 2j)).conj().imag + x.real + x.imag,
        lambda x: sum(x),
    ):
        assert_like_numpy(function, BLOCK)


EINSUMS = {
    "xrej,rij,ej->xei": [(3, 3, 50, 1), (3, 10, 10), (50, 10)],  # affine elements
    "xrej,rij,xej->ei": [(3, 3, 50, 10), (3, 10, 10), (3, 50, 10)],
    "ifj,fej,fej->ei": [(10, 4, 6), (4, 50, 1), (4, 50, 6)],
    "ei,ij,ej->ei": [(50, 1), (10, 10), (50, 10)],
    "ej,ej->e": [(5, 40), (5, 40)],
    "ij,ej->ei": [(3, 4), (0, 4)],
    "ij,j->i": [(3, 1), (4,)],
    "ej->e": [(5, 4)],
    "ij->ji": [(5, 4)],
    "ii->i": [(4, 4)],
    "...j,j": [(2, 3, 4), (4,)],
}


@pytest.mark.parametrize("equation", EINSUMS)
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_einsum_is_numpys(equation, dtype):
    operands = [RANDOM.integers(-3, 4, shape).astype(dtype) for shape in EINSUMS[equation]]
    if dtype == np.int32 and "..." in equation:
        operands = [operand.astype(np.float32) for operand in operands]
    assert_like_numpy(
        lambda *arrays: functions.einsum(equation, arrays, DEVICE),
        *operands,
        reference=partial(np.einsum, equation),
    )


def test_reductions_and_selections_are_numpys():
    on_device = {"device": DEVICE}
    for function, reference in [
        (functions.total, np.sum),
        (partial(functions.total, axis=(0, -1)), partial(np.sum, axis=(0, -1))),
        (lambda x: functions.total(x > 0), lambda x: np.sum(x > 0)),
        (partial(functions.least, axis=1), partial(np.min, axis=1)),
        (functions.greatest, np.max),
        (lambda x: functions.any_true(x > 2), lambda x: np.any(x > 2)),
        (functions.all_true, np.all),
        (lambda x: functions.vdot(x * 1j, x), lambda x: np.vdot(x * 1j, x)),
        (lambda x: functions.where(x > 0, 1, 0.1, **on_device), lambda x: np.where(x > 0, 1, 0.1)),
        (
            lambda x: functions.stack(x, x > 0, axis=1, **on_device),
            lambda x: np.stack([x, x > 0], 1),
        ),
        (lambda x: functions.full_like(x, 0.1), lambda x: np.full_like(x, 0.1)),
        (lambda x: functions.ELEMENTWISE["clip"](x, 0, None), lambda x: np.clip(x, 0, None)),
        (lambda x: functions.ELEMENTWISE["around"](x, 1), lambda x: np.around(x, 1)),
    ]:
        assert_like_numpy(function, BLOCK, reference=reference)


def test_a_sparse_product_has_empty_rows():
    matrix = np.array([[0, 0, 0, 0], [1.0, 0, 2, 0], [0, 0, 0, 0], [0, 3, 0, 0]])
    parts = [ours(np.array(part)) for part in ([1.0, 2, 3], [0, 2, 1], [0, 0, 2, 2, 3])]
    product = partial(functions.csr_product, *parts)
    assert_like_numpy(product, BLOCK[:, 0], reference=matrix.__matmul__)


def test_an_object_array_takes_an_array_as_one_entry():
    vector = np.empty(2, object)
    vector[0], vector[1] = ours(FLOATS), 2.0
    for product in (vector * ours(INTEGERS), ours(INTEGERS) * vector):
        assert_equal(product[0].to_numpy(), FLOATS * INTEGERS)
        assert_equal(product[1].to_numpy(), 2.0 * INTEGERS)


def test_no_memory_is_shared_with_numpy_or_with_a_copy():
    source = np.ones(3)
    array = ours(source)
    copy, alias = array.copy(), array
    source[0] = array.to_numpy()[1] = 5
    array += 1
    assert alias.to_numpy().tolist() == [2, 2, 2]
    assert copy.to_numpy().tolist() == [1, 1, 1]


def test_a_reduction_gives_a_number():
    first = total = functions.total(ours(INTEGERS))
    total /= 8
    assert (first.item(), total.item(), range(20)[first]) == (12, 1.5, 12)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: operator.setitem(x, 0, 1), TypeError, "use actx.np.where"),
        (lambda x: x[4], IndexError, "index 4 is outside axis 0 of length 4"),
        (lambda x: x[0, 0, 0, 0], IndexError, "4 indices for an array of shape"),
        (lambda x: x[x], IndexError, "must hold integers"),
        (lambda x: x.reshape(7, -1), ValueError, "cannot reshape"),
        (lambda x: bool(x), ValueError, "no truth value"),
        (lambda x: operator.iadd(x.astype(int), 0.5), ValueError, "cannot store"),
        (lambda x: functions.least(x[:0]), ValueError, "no least or greatest"),
        (lambda x: functions.total(x, 3), ValueError, "has no axis 3"),
        (lambda x: functions.einsum("ijk,ij->k", [x, x[0]], DEVICE), ValueError, "i has lengths"),
        (lambda x: functions.einsum("ij->i", [x], DEVICE), ValueError, "does not fit"),
        (lambda x: TorchArray.from_numpy(np.array(["a"]), DEVICE), TypeError, "no dtype for"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(ours(BLOCK))
