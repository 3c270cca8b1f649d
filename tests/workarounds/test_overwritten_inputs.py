import pytest
import torch
from support import DEVICE, assert_same, check, compile_for_real, rand

READERS = {
    "whole": lambda m: m,
    "a strided row": lambda m: m.T[:, 1],
    "expanded": lambda m: m[2:3].expand(4, -1),
    "a piece": lambda m: m.unbind()[3],
    "a clone": lambda m: m.clone(),
}


def updating(read):
    def fn(x, memory):
        y = (x + read(memory)).tanh().sin()
        memory.add_(1)
        return y

    return fn


def arguments():
    return rand(8, 4, 50), rand(4, 50, grad=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_backward_reads_the_old_value(name, dynamic):
    assert check(updating(READERS[name]), arguments(), dynamic=dynamic).calls("strided_copy")


def test_through_inductor():
    assert_same(updating(READERS["a strided row"]), arguments(), compile_for_real)


def test_running_statistics_are_not_copied():
    backend = check(torch.nn.BatchNorm1d(50, device=DEVICE), (rand(8, 50),))
    assert backend.calls("copy_")
    assert not backend.calls("strided_copy")


def test_a_write_in_backward_reaches_the_input():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count.add_(1)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.count.add_(10)
            return grad * 2, None

    x, count = rand(3), torch.zeros(1, device=DEVICE)
    compile_for_real(lambda x, count: Counted.apply(x, count), fullgraph=True)(
        x, count
    ).sum().backward()
    assert count.item() == 11
