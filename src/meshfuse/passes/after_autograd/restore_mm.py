"""restore_mm: the matmuls that we leave to cuBLAS become ATen's calls again.

    cublas_matmul(a, b, bias)   ->   addmm(bias, a, b)

They carry a name of ours through autograd only to escape Inductor's padding; see `ops.cublas`.
"""

import torch

from meshfuse.graph.arguments import argument
from meshfuse.graph.traced import emit
from meshfuse.ops.cublas import cublas_matmul
from meshfuse.passes.after_autograd.edits import calls, replace
from meshfuse.passes.context import TracedContext

aten = torch.ops.aten


def restore_mm(context: TracedContext) -> None:
    for call in calls(context.module.graph, cublas_matmul):
        left, right, bias = (argument(call, name) for name in ("left", "right", "bias"))
        target, addends = (aten.mm, ()) if bias is None else (aten.addmm, (bias,))
        replace(call, emit(call, target.default, *addends, left, right), call)
        context.note(call, f"left a matmul to Inductor as {target}")
