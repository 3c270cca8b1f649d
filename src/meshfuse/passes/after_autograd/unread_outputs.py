"""unread_outputs: a kernel does not write an output that nothing reads.

Our backward functions ask for every gradient, and AOTAutograd drops only the calls that are wholly
unused. A norm with a frozen weight, for example, would still sum that weight's gradient.
"""

from meshfuse.graph.arguments import argument, set_argument
from meshfuse.graph.traced import evaluate
from meshfuse.passes.after_autograd.edits import OUTPUTS, calls, output_name
from meshfuse.passes.context import TracedContext


def drop_unread_outputs(context: TracedContext) -> None:
    for call in calls(context.module.graph, *OUTPUTS):
        read = {output_name(item) for item in call.users if item.users}
        for item in [item for item in call.users if not item.users]:
            call.graph.erase_node(item)
        for name, switch in OUTPUTS[call.target].items():
            if switch and name not in read and (setting := argument(call, switch)):
                set_argument(call, switch, False if setting is True else None)  # a flag or a dtype
                context.note(call, f"{call.target} does not write `{name}`")
        evaluate(call)
