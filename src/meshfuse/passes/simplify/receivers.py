"""Part of `split_linear`: a gather reads only the rows of its table that a sum has segments for.

    x = cat([receivers, senders]);  zeros(R).index_add(0, r, f(x[r]))   ->   ... f(x[:R][r])

The sum refuses any index from R on, so the gather never reads those rows. They are then not
projected, and one plan serves the gather and the sum. neural-lam stacks its nodes like this.
Near miss: a sum whose negative indices count from the end, which is another end than the table's.
"""

from contextlib import suppress

from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.recognise.spellings import as_gather, as_segment_reduction
from meshfuse.graph.values import fixed_size, tensor
from meshfuse.passes.context import Context


def trim_tables(context: Context) -> None:
    editor, effects = context.editor, context.editor.effects
    segments: dict[Node, int] = {}  # by index
    for node in editor.nodes():
        with suppress(Decline):  # `segment_sum` reports the reason
            total = as_segment_reduction(node, effects)
            size = total and fixed_size(tensor(node).shape[total.dim])
            if total and size and not total.wrap and effects.never_written(total.index):
                segments[total.index] = size
    for node in editor.nodes() if segments else ():
        if (gather := as_gather(node, effects)) and (size := segments.get(gather.index)):
            rows = fixed_size(tensor(gather.table).shape[gather.dim])
            if rows is not None and size < rows:
                table = editor.emit(node, "narrow", gather.table, gather.dim, 0, size)
                editor.replace((node, editor.emit_gather(node, table, gather.dim, gather)))
