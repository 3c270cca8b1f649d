"""Inductor may simplify a new tensor to one of the graph's inputs, and return that input.

    def step(state, x):
        return state.zero_() + x        becomes `return x`

A later write to the result would then change `x`. Such a result gets a copy.
Near miss: a result that is an input, or a view of one, in eager too.
"""

from typing import Any

from meshfuse import internals
from meshfuse.graph.traced import emit
from meshfuse.graph.values import is_tensor
from meshfuse.ops.copies import strided_copy
from meshfuse.passes.context import TracedContext


def separate_from_inputs(context: TracedContext) -> None:
    if context.kind == "backward":
        return
    module = context.module
    output: Any = module.graph.output_node()
    results = list(output.args[0])
    for at, is_alias in internals.results_alias_inputs().items():
        source = results[at]
        # Not through a `getitem`: AOTAutograd does not count the pieces of a `split` as views.
        while is_tensor(source) and internals.returns_a_view(source.target):
            source = source.all_input_nodes[0]
        if not is_alias and is_tensor(source) and source.op == "placeholder":
            results[at] = emit(output, strided_copy, results[at])
            context.note(results[at], "copied a result that PyTorch had simplified to an input")
    if results != list(output.args[0]):
        output.args = (tuple(results),)
