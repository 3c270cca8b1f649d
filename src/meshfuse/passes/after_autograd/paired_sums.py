"""paired_sums: two segment sums of the same rows share a launch, and mostly one read of them.

    sum_segments(g, senders), sum_segments(g, receivers)   ->   sum_by_both(g, senders, receivers)

Those are the gradients of a split linear's two tables. No value changes.
Near miss: a second plan that is made only after the first sum has been read.
"""

import operator

from torch.fx import Node

from meshfuse.graph.arguments import argument
from meshfuse.graph.traced import emit
from meshfuse.graph.values import tensor
from meshfuse.ops.segments import sum_by_both, sum_segments
from meshfuse.passes.after_autograd.edits import calls
from meshfuse.passes.context import TracedContext


def _pair(first: Node, second: Node) -> bool:
    if all(user > second for user in first.users):
        place = second
    elif all(operand < first for operand in second.all_input_nodes):
        place = first
    else:
        return False
    plans = (
        [argument(call, name) for call in (first, second)]
        for name in ("order", "items", "segments")
    )
    both = emit(place, sum_by_both, argument(first, "values"), *plans)
    for at, call in enumerate((first, second)):
        call.replace_all_uses_with(emit(place, operator.getitem, both, at))
    for call in (first, second):
        call.graph.erase_node(call)
    return True


def pair_sums(context: TracedContext) -> None:
    waiting: dict[Node, Node] = {}  # by the rows that it sums
    for call in calls(context.module.graph, sum_segments):
        values = argument(call, "values")
        if not argument(call, "mean") and argument(call, "dtype") == tensor(values).dtype:
            if values in waiting and _pair(waiting.pop(values), call):
                context.note(call, "two sums of the same rows share a launch")
            else:
                waiting[values] = call
