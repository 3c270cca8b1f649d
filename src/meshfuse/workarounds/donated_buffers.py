"""A compiled backward reuses the memory of saved tensors, and then refuses `retain_graph`.

    f(x).sum().backward()
    f(x).sum().backward(retain_graph=True)        an error about donated buffers

Stock `torch.compile` has this error wherever it saves a tensor other than an input. We also save
plans and checked indices where it saves only inputs. So that this adds no error to a program, a
graph that we have changed donates no buffers.
"""

from meshfuse import internals
from meshfuse.passes.context import TracedContext


def keep_saved_tensors(context: TracedContext) -> None:
    if context.is_rewritten and (donated := internals.donated_buffers()):
        output = context.module.graph.output_node()
        context.note(output, f"backward does not reuse the memory of {len(donated)} saved tensors")
        donated.clear()  # in place: with tensor subclasses, two records share this list
