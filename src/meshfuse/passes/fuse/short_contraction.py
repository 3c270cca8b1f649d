"""matmul: a contraction with little to reuse becomes a multiply and a sum.

    einsum("eij,ej->ei", a, v)   ->   (a * v[:, None]).sum(-1)

Inductor fuses that with the pointwise work around it, where cuBLAS would need a launch of its own.
Near miss: a batch of vectors of more than 32 elements, which is left to cuBLAS.
"""

from itertools import permutations

from meshfuse import internals
from meshfuse.graph.decisions import Decline
from meshfuse.graph.recognise.matmuls import Matmul
from meshfuse.graph.values import tensor
from meshfuse.ops.contraction import Form, order_of
from meshfuse.ops.short_contraction import is_short, short_contraction
from meshfuse.passes.context import Context
from meshfuse.passes.fuse.matmul_checks import is_attention, kept_inputs


def shorten(matmul: Matmul, context: Context) -> str | None:
    editor, node = context.editor, matmul.node
    equation = "{},{}->{}".format(*matmul.letters, matmul.result)
    letters = "".join(matmul.letters)
    lengths = [size for operand in matmul.operands for size in tensor(operand).shape]
    if not (tensor(node).is_cuda or tensor(node).is_meta or context.settings.force):
        return None
    # The hints go first, so that a long contraction gets no guard.
    if not all(
        is_short(equation, dict(zip(letters, s, strict=True)))
        for s in (internals.size_hints(lengths), lengths)
    ):
        return None
    if is_attention(node):
        raise Decline("it is part of attention, which PyTorch turns into one kernel")
    for operand, other in permutations(matmul.operands):
        kept_inputs(operand, other, node, editor)  # only to decline: `saved_views` tracks inputs
    form = Form(equation, order_of(tensor(node), matmul.result), tensor(node).dtype)
    editor.replace(
        (node, editor.emit(node, short_contraction, *matmul.operands, *form, like=tensor(node)))
    )
    return "wrote a short contraction as a multiply and a sum"
