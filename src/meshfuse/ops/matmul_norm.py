"""The kernel operator of a linear with its norm and a residual, which only a forward pass needs."""

from typing import Any, NamedTuple

from torch import Tensor

from meshfuse.kernels.runtime.replay import scratch
from meshfuse.ops.matrices import dense_rows, optional_rows
from meshfuse.ops.norm import ForwardDtypes
from meshfuse.ops.registration import in_groups, kernel_operator


class Operands(NamedTuple):
    bias: Any  # of the linear
    scale: Any
    shift: Any
    residual: Any
    eps: float
    centre: bool


def _allocate(x: Tensor, right: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    dtypes, _ = in_groups(arguments, ForwardDtypes, Operands)
    return tuple(
        dtype
        and x.new_empty(x.shape[0], 2 if name == "statistics" else right.shape[1], dtype=dtype)
        for name, dtype in dtypes._asdict().items()
    )


@kernel_operator(
    "(Tensor x, Tensor right, ScalarType? out, ScalarType? copy, ScalarType? sums,"
    " ScalarType? statistics, ScalarType? pre, Tensor? bias, Tensor? scale, Tensor? shift,"
    " Tensor? residual, float eps, bool centre) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _allocate,
)
def matmul_norm(
    outputs: tuple[Tensor | None, ...], x: Tensor, right: Tensor, *arguments: Any
) -> None:
    """Called as `matmul_norm(x, right, *ForwardDtypes, *Operands)`.

    The outputs are those of `norm_forward`, with `x @ right + bias` as `pre`, and with no sums.
    A call that the one kernel cannot take, as with few rows under dynamic shapes, gets two.
    """
    from meshfuse.kernels.matmul.epilogue import epilogue_matmul
    from meshfuse.kernels.norm.forward import Outputs, norm
    from meshfuse.kernels.runtime.launch import has_gluon

    _, (*tensors, eps, centre) = in_groups(arguments, ForwardDtypes, Operands)
    bias, scale, shift, residual = map(optional_rows, tensors)
    x, wanted = dense_rows(x), Outputs(*outputs)
    if has_gluon():
        from meshfuse.kernels.matmul import panel_norm

        if panel_norm.takes(wanted, x, residual):
            panel_norm.panel_norm(wanted, x, right.T, bias, scale, shift, residual, eps, centre)
            return
    pre = scratch(x, len(x), right.shape[1], dtype=x.dtype) if wanted.pre is None else wanted.pre
    epilogue_matmul([x], [right.T], pre, bias=bias)
    norm(wanted._replace(pre=None), pre, eps, centre, weight=scale, bias=shift, residual=residual)
