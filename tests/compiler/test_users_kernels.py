import pytest
import torch
import triton
import triton.language as tl
from support import compile_for_real, rand


@triton.jit
def shift_kernel(source, target, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at + 1, at + 1 < count, other=0.0), at < count)


@pytest.mark.gpu
def test_a_triton_kernel_of_the_users_runs():
    def fn(x):
        shifted = torch.empty_like(x)
        shift_kernel[(1,)](x.sin(), shifted, len(x), 64)
        return shifted + x

    x = rand(50, grad=False)
    torch.testing.assert_close(compile_for_real(fn)(x), fn(x))
