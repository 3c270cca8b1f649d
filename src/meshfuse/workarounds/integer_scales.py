"""Attention whose scores are divided by an integer fails to compile in training.

    softmax(q @ k.mT / 8) @ v        IndexError: list index out of range

Inductor traces its patterns of attention again with the numbers that it matched. There an integer
becomes a symbol, on which Dynamo then cannot guard. A float gives the same quotient and no symbol.
Near miss: a graph without a softmax, which none of those patterns match.
"""

from meshfuse.graph.calls import call_named
from meshfuse.graph.recognise.spellings import is_float
from meshfuse.passes.context import Context


def divide_by_floats(context: Context) -> None:
    nodes = list(context.editor.nodes())
    if not any(call_named(node, "softmax", "_softmax") for node in nodes):
        return
    for node in nodes:
        if call_named(node, "div", "divide", "true_divide") and len(node.args) == 2:
            dividend, divisor = node.args
            if is_float(dividend) and isinstance(divisor, int):
                node.update_arg(1, float(divisor))
