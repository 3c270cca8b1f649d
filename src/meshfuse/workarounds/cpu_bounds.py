"""On a CPU, an index out of range in one of Inductor's threaded loops aborts the process.

    torch.compile(lambda x, i: x[i] * 2)(x, i + len(x))        ends Python, with no IndexError

So the index of each gather and segment sum that is left to Inductor is checked before the loop.
Near miss: a long index into thin rows, where the check would take as long as the work.
"""

from contextlib import suppress

from torch import Tensor
from torch.fx import Node

from meshfuse.graph.decisions import Decline
from meshfuse.graph.recognise.spellings import Gather, as_gather, as_segment_sum
from meshfuse.graph.values import elements, is_integer, is_tensor, tensor
from meshfuse.ops.plan import checked_index
from meshfuse.passes.context import Context

MAX_THIN_CHECK = 4096
MIN_CHECKED_ROW_BYTES = 128


def _check_costs_too_much(index: Node, rows: Tensor) -> bool:
    count, moved = elements(tensor(index).shape) or 0, elements(rows.shape) or 0
    return count > MAX_THIN_CHECK and moved * rows.element_size() < count * MIN_CHECKED_ROW_BYTES


def check_cpu_indices(context: Context) -> None:
    editor = context.editor
    for node in editor.nodes():
        with suppress(Decline):  # a scatter that is no segment sum stays as it is
            use = as_gather(node, editor.effects) or as_segment_sum(node, editor.effects)
            if use is None or not tensor(node).is_cpu:
                continue
            rows = tensor(node if isinstance(use, Gather) else use.values)
            if _check_costs_too_much(use.index, rows):
                continue
            indexed = tensor(use.table if isinstance(use, Gather) else node)
            [size] = editor.emit_sizes(node, [editor.locate(indexed.shape[use.dim])])
            checked = editor.emit(node, checked_index, use.index, size, use.wrap)
            [operand] = (n for n in node.all_input_nodes if is_tensor(n) and is_integer(n))
            if operand is not use.index and use.wrap:  # `operand` is where(i < 0, i + size, i)
                checked = editor.emit(node, "remainder", checked, size)
            if operand is not use.index and tensor(operand).ndim == 1:
                checked = editor.emit(node, "flatten", checked)
            elif operand is not use.index:
                line = [-1 if axis == use.dim else 1 for axis in range(indexed.ndim)]
                checked = editor.emit(node, "view", checked, line)
                checked = editor.emit(node, "expand_as", checked, operand)
            node.replace_input_with(operand, checked)
            context.note(node, "checks the index before Inductor's loop")
