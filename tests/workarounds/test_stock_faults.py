"""Stock `torch.compile` still has each fault that `meshfuse.workarounds` mends.

Each function is named for a file there, and returns whether stock shows the fault. When one fails,
PyTorch has fixed it: enter that release in `FIXED_IN`. The file can go once the oldest supported
release has the fix. The programs run on the CPU, where the faults were found.
"""

import logging
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch.autograd.graph import saved_tensors_hooks

from meshfuse import internals, workarounds
from meshfuse.versions import is_tested
from meshfuse.workarounds import loop_order as loop_order_mend

FIXED_IN = {"aliased_operands": (2, 16), "loop_order": loop_order_mend.FIXED_IN}


def rand(*shape, grad=False):
    return torch.randn(*shape, requires_grad=grad)


def differ(a, b):
    return not torch.allclose(a, b, atol=1e-4)


def gives_another_result(fn, *arguments):
    eager, stock = (run(*map(torch.clone, arguments)) for run in (fn, torch.compile(fn)))
    return differ(eager, stock)


def raises(call, error, text):
    try:
        call()
    except error as caught:
        if text not in str(caught):
            raise
        return True
    return False


@torch.library.custom_op("stock_faults::advance", mutates_args=["state"])
def advance(state: torch.Tensor, old: torch.Tensor) -> None:
    state.add_(1).add_(old)


@torch.library.custom_op("stock_faults::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


def aliased_operands():
    def step(u):
        advance(u, u.clone())
        return u

    return gives_another_result(step, rand(8))


def cached_floats():
    def fn(x, t):
        return F.layer_norm(x, [8], eps=2 * t) * t

    compiled, x = torch.compile(fn), rand(8)
    return any(differ(compiled(x, t), fn(x, t)) for t in (0.1, 0.5, 2.0))


ABORTING = """
import os, resource, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
torch.set_num_threads(2)
gather = torch.compile(lambda x, i: x[i] * 2)
try:
    gather(torch.ones(8, 64), torch.full([4096], 8))
except (IndexError, RuntimeError) as error:
    assert "out of" in str(error)
"""


def cpu_bounds():
    finished = run_python("-c", ABORTING)
    assert finished.returncode <= 0, finished.stderr
    return finished.returncode < 0  # ended by a signal


def donated_buffers():
    compiled, x = torch.compile(lambda x: (x @ x).sin()), rand(4, 4, grad=True)
    compiled(x).sum().backward()
    return raises(lambda: compiled(x).sum().backward(retain_graph=True), RuntimeError, "donated")


def integer_scales():
    compiled = torch.compile(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v)
    given = [rand(2, 2, 20, 16, grad=True) for _ in "qkv"]
    return raises(lambda: compiled(*given), Exception, "list index out of range")


def loop_order():
    def fn(u, v, w, i):
        return w + v[0], w + u.index_add(0, i, v)

    arguments = rand(12, 32), rand(12, 32), rand(12, 32), torch.randint(12, [12])
    return differ(torch.compile(fn)(*arguments)[1], fn(*arguments)[1])


def merged_results():
    def fn(x):
        return x.sort().values, x.sort().values

    first, second = torch.compile(fn)(rand(4, 4, grad=True))
    return first.data_ptr() == second.data_ptr()


def negative_bit():
    x = torch.randn(8, dtype=torch.complex64).conj().imag
    return differ(torch.compile(lambda x: x + 1)(x), x + 1)


def overwritten_inputs():
    def fn(x, m):
        y = (x + m).tanh().sin()
        m.add_(1)
        return y

    x, m = rand(8, 4, 50, grad=True), rand(4, 50)
    results = (run(x, m.clone()).sum() for run in (fn, torch.compile(fn)))
    return differ(*(torch.autograd.grad(result, x)[0] for result in results))


def returned_inputs():
    x = rand(8)
    return torch.compile(lambda state, x: state.zero_() + x)(rand(8), x).data_ptr() == x.data_ptr()


def saved_strides():
    with saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        y = torch.compile(torch.sin)(rand(4, 8, grad=True).T)
    return raises(y.sum().backward, AssertionError, "stride")


def saved_views():
    x, w = rand(2, 3, 4), rand(4, 4, grad=True)
    y = torch.compile(lambda x, w: F.linear(x, w))(x, w)
    x.add_(1)
    return not raises(y.sum().backward, RuntimeError, "modified by an inplace operation")


def shared_gradients():
    x, y, w = rand(2, 3, 4, grad=True), rand(2, 3, 4, grad=True), rand(4, 4)
    torch.compile(lambda x, y, w: F.linear(x + y, w))(x, y, w).sum().backward()
    return x.grad.data_ptr() == y.grad.data_ptr()


def slow_log():
    def fn(x):
        for _ in range(6):
            x = x @ x
        return doubled(x)

    from torch._inductor.graph import log

    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "handlers", [handler])
        level = log.level
        log.setLevel(logging.INFO)
        try:
            with torch.compiler.config.patch(force_disable_caches=True):
                torch.compile(fn)(torch.eye(4))
        finally:
            log.setLevel(level)
    return any(text.count("InputBuffer") >= 2**6 for text in messages)  # once for each path


def traced_functions():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, grad):
            return 2 * grad * context.saved_tensors[0]

    def fn(x):
        return x * torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)[0]

    x = rand(4, grad=True)
    with internals.tracing_autograd():
        runs = fn, torch.compile(fn, backend="aot_eager")
        return differ(*(torch.autograd.grad(run(x).sum(), x)[0] for run in runs))


def write_back():
    def step(pending, i, m):
        total = pending.index_add(0, i, m)
        pending.zero_()
        return total

    def snapshot(pending, i, m):
        total = pending.index_add(0, i, m)
        pending.copy_(total)
        return total

    state, i, m = rand(6, 8), torch.randint(6, [6]), rand(6, 8)
    if gives_another_result(step, state, i, m):
        return True
    return torch.compile(snapshot)(state, i, m).data_ptr() == state.data_ptr()


@pytest.mark.parametrize("name", [file.name for file in pkgutil.iter_modules(workarounds.__path__)])
def test_stock_has_the_fault(name):
    if name in FIXED_IN and torch.__version__ >= FIXED_IN[name]:
        pytest.skip(f"fixed in PyTorch {FIXED_IN[name]}")
    is_faulty = globals()[name]()
    if not is_faulty and not is_tested("torch", torch.__version__):
        pytest.skip("fixed in this untested release: enter it in FIXED_IN")
    assert is_faulty
