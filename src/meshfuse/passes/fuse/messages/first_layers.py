"""Part of `messages`: the first layer of an edge MLP that reads nothing wide but its nodes.

    h = gelu(p[s] + q[r]);  y = h W^T   ->   h = messages(p, q, plan(s), plan(r))

Backward walks each index once, computes the slope again and sums the gradient as it goes. So
neither the activation's input nor its gradient reaches memory.
Near miss: a layer that also multiplies wide edge features, which `affine` takes.
"""

from torch.fx import Node

from meshfuse.graph.editor import sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import as_linear
from meshfuse.graph.values import is_row_major, same_shape, tensor
from meshfuse.ops.sum_terms import sum_terms
from meshfuse.passes.fuse.messages.region import Region
from meshfuse.passes.fuse.messages.steps import Kind, as_step, fits_a_kernel


def first_layer(split: Node, effects: Effects) -> Region | None:
    """The split linear, its gathers and the pointwise calls up to the next linear."""
    if split.target is not sum_terms or not tensor(split).requires_grad:
        return None
    axis = tensor(split).ndim - 2
    if not fits_a_kernel(split, axis) or (step := as_step(split, axis, effects)) is None:
        return None
    steps, last = {split: step}, split
    for rows in step.rows:
        gather = as_step(rows, axis, effects)
        if gather is None or gather.kind is not Kind.GATHER or sole_user(rows) is not split:
            return None
        steps[rows] = gather
    while (reader := sole_user(last)) and not as_linear(reader, effects):
        is_alike = reader.op != "output" and effects.same_mode(reader, split)
        following = as_step(reader, axis, effects) if is_alike else None
        if following is None or following.kind is not Kind.CALL or len(following.rows) > 1:
            return None
        steps[last := reader] = following
    is_regular = is_row_major(tensor(last)) and same_shape(tensor(last).shape, tensor(split).shape)
    is_found = reader and step.rows and last is not split and is_regular
    return Region([], dict(sorted(steps.items())), edge_results=[last]) if is_found else None
