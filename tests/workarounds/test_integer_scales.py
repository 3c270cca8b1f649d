from functools import partial

from support import assert_same, compile_for_real, rand


def test_attention_that_divides_by_an_integer_trains():
    def attend(q, k, v):
        return ((q @ k.mT / 4).softmax(-1) @ v).flatten()

    given = [rand(2, 2, 20, 16) for _ in "qkv"]
    assert_same(attend, given, partial(compile_for_real, options={}))
