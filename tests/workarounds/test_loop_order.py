from support import NODES, WIDTH, assert_same, compile_for_real, index, rand


def test_fused_loops_wait_for_a_scatter():
    def fn(u, v, w, i):
        return w + v[0], w + u.index_add(0, i, v)

    states = [rand(NODES, WIDTH, grad=False, device="cpu") for _ in range(3)]
    arguments = *states, index(NODES, NODES, device="cpu")
    assert_same(fn, arguments, lambda fn: compile_for_real(fn, options={}))
