"""A result that is a new tensor in eager is never one of the inputs."""

from typing import Any

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.graph.traced import emit
from meshfuse.graph.values import is_tensor
from meshfuse.ops.copies import strided_copy


def separate_from_inputs(module: GraphModule) -> None:
    """`state.zero_(); return state + x` is simplified to `return x`, which the caller may edit."""
    output: Any = module.graph.output_node()
    results = list(output.args[0])
    for at, is_alias in internals.results_alias_inputs().items():
        source = results[at]
        # Not through a `getitem`: AOTAutograd does not count the pieces of a `split` as views.
        while is_tensor(source) and internals.returns_a_view(source.target):
            source = source.all_input_nodes[0]
        if not is_alias and is_tensor(source) and source.op == "placeholder":
            results[at] = emit(output, strided_copy, results[at])
    if results != list(output.args[0]):
        output.args = (tuple(results),)
        module.recompile()
