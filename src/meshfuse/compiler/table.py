"""Every pass, in the order in which a graph meets them."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from meshfuse.passes.after_autograd.absorb_epilogues import absorb_epilogues
from meshfuse.passes.after_autograd.casts import merge_casts
from meshfuse.passes.after_autograd.matmul_norm import absorb_norms
from meshfuse.passes.after_autograd.open_epilogues import open_epilogues
from meshfuse.passes.after_autograd.paired_sums import pair_sums
from meshfuse.passes.after_autograd.ranges import compute_in_ranges
from meshfuse.passes.after_autograd.restore_mm import restore_mm
from meshfuse.passes.after_autograd.unread_outputs import drop_unread_outputs
from meshfuse.passes.context import each_call
from meshfuse.passes.fuse.affine import affine
from meshfuse.passes.fuse.conditions import inline_condition
from meshfuse.passes.fuse.dense_layers.rule import cut_gated_linear, fuse_dense_layers
from meshfuse.passes.fuse.matmul import fold_into_matmul
from meshfuse.passes.fuse.messages.rule import fuse_first_layer, fuse_messages
from meshfuse.passes.fuse.norm import norm
from meshfuse.passes.fuse.segment_sum import segment_sum
from meshfuse.passes.fuse.shared_input_linears import merge_shared_input_linears
from meshfuse.passes.lower.plans import hoist_plans, share_plans
from meshfuse.passes.lower.prologue import split_off_joins
from meshfuse.passes.lower.regions import mark_results, remove_marks
from meshfuse.passes.retrace import write_out_gradients
from meshfuse.passes.simplify.attention.modules import open_module
from meshfuse.passes.simplify.attention.rule import fuse_attention
from meshfuse.passes.simplify.batch.join import batch
from meshfuse.passes.simplify.batch.scatters import merge_scatters, rejoin
from meshfuse.passes.simplify.dedupe import merge_constants, merge_reductions, merge_repeats
from meshfuse.passes.simplify.edge_index import unwrap_indices
from meshfuse.passes.simplify.elements.rule import (
    fuse_boundaries,
    fuse_elements,
    fuse_joined_boundaries,
)
from meshfuse.passes.simplify.fields import keep_fields
from meshfuse.passes.simplify.index_views import merge_index_views
from meshfuse.passes.simplify.prefilled_scatter import merge_prefilled_scatter
from meshfuse.passes.simplify.receivers import trim_tables
from meshfuse.passes.simplify.slices import move_slices
from meshfuse.passes.simplify.sorted_segments import index_sorted_segments
from meshfuse.passes.simplify.split_linear import split_linear
from meshfuse.passes.simplify.terms import cut_terms, join_terms
from meshfuse.workarounds.aliased_operands import separate_operands
from meshfuse.workarounds.cpu_bounds import check_cpu_indices
from meshfuse.workarounds.donated_buffers import keep_saved_tensors
from meshfuse.workarounds.integer_scales import divide_by_floats
from meshfuse.workarounds.merged_results import separate_results
from meshfuse.workarounds.overwritten_inputs import keep_overwritten
from meshfuse.workarounds.returned_inputs import separate_from_inputs
from meshfuse.workarounds.saved_views import track_saved_views
from meshfuse.workarounds.shared_gradients import separate_gradients
from meshfuse.workarounds.write_back import write_back_last


class Phase(Enum):
    """When a pass runs, and so what its function takes."""

    RETRACE = auto()  # the whole graph; the passes of this phase and the next two are the *rules*
    SIMPLIFY = auto()  # a `Context`
    FUSE = auto()  # a `Context`
    LOWER = auto()  # a `Context`
    PROLOGUE = auto()  # the whole graph and its inputs, which it replaces
    AFTER_AUTOGRAD = auto()  # a `TracedContext`


RETRACE, SIMPLIFY, FUSE, LOWER, PROLOGUE, AFTER_AUTOGRAD = Phase


class Pass(NamedTuple):
    name: str  # for "meshfuse.disable" and the report; several steps may share one
    phase: Phase
    function: Callable[..., Any]
    required: bool = False  # whether results depend on it, so that it cannot be disabled


PASSES = [
    Pass("gradients", RETRACE, write_out_gradients),
    #
    Pass("edge_index", SIMPLIFY, unwrap_indices),  # no other rule sees a call on a subclass
    Pass("attention", SIMPLIFY, each_call(open_module)),  # early, for all rules to see inside
    Pass("dedupe", SIMPLIFY, merge_constants),
    Pass("dedupe", SIMPLIFY, merge_index_views),
    Pass("dedupe", SIMPLIFY, merge_repeats),  # first: other rules know shared work by its node
    Pass("sorted_segments", SIMPLIFY, index_sorted_segments),  # into forms that later rules know
    Pass("prefilled_scatter", SIMPLIFY, each_call(merge_prefilled_scatter)),  # likewise
    Pass("dedupe", SIMPLIFY, merge_reductions),
    # Before `batch` joins the interior to its boundaries. Many boundaries are left for it to join.
    Pass("elements", SIMPLIFY, fuse_elements),
    Pass("elements", SIMPLIFY, fuse_boundaries),
    Pass("batch", SIMPLIFY, batch),
    Pass("batch", SIMPLIFY, each_call(merge_scatters)),
    Pass("batch", SIMPLIFY, each_call(rejoin)),
    Pass("elements", SIMPLIFY, fuse_joined_boundaries),
    Pass("fields", SIMPLIFY, each_call(keep_fields)),  # after `batch`, to widen one subgraph only
    Pass("split_linear", SIMPLIFY, trim_tables),
    Pass("split_linear", SIMPLIFY, each_call(move_slices)),
    Pass("dense_layers", SIMPLIFY, each_call(cut_gated_linear)),  # while it is one linear
    Pass("split_linear", SIMPLIFY, each_call(split_linear)),
    Pass("attention", SIMPLIFY, fuse_attention),  # `affine` then sees what it reads
    Pass("dedupe", SIMPLIFY, merge_repeats),  # the last two rules repeat casts, slices and masks
    Pass("split_linear", SIMPLIFY, each_call(join_terms)),  # knows equal inputs by their node
    Pass("split_linear", SIMPLIFY, each_call(cut_terms)),
    #
    Pass("dense_layers", FUSE, each_call(fuse_dense_layers)),  # takes the sums that it can
    # Before `affine`, which would write a split linear's result to memory.
    Pass("messages", FUSE, each_call(fuse_messages, last_first=True)),
    Pass("messages", FUSE, each_call(fuse_first_layer)),
    Pass("norm", FUSE, each_call(inline_condition)),  # before `affine` merges those linears
    Pass("affine", FUSE, each_call(affine)),  # takes the split's gathers before `segment_sum` does
    Pass("affine", FUSE, each_call(merge_shared_input_linears)),  # of the linears that are left
    Pass("norm", FUSE, each_call(norm)),  # takes the sum after it before `segment_sum` does
    Pass("segment_sum", FUSE, each_call(segment_sum)),
    Pass("matmul", FUSE, each_call(fold_into_matmul)),
    #
    Pass("cpu_bounds", LOWER, check_cpu_indices, required=True),
    Pass("integer_scales", LOWER, divide_by_floats, required=True),
    Pass("plans", LOWER, hoist_plans),
    Pass("plans", LOWER, share_plans),  # also merges the checks of `cpu_bounds`
    Pass("regions", LOWER, mark_results),
    #
    Pass("prologue", PROLOGUE, split_off_joins),
    #
    Pass("donated_buffers", AFTER_AUTOGRAD, keep_saved_tensors, required=True),
    # Before any edit, because it reads the fake values as autograd left them.
    Pass("merged_results", AFTER_AUTOGRAD, separate_results, required=True),
    Pass("returned_inputs", AFTER_AUTOGRAD, separate_from_inputs, required=True),
    Pass("regions", AFTER_AUTOGRAD, remove_marks),
    Pass("absorb_epilogues", AFTER_AUTOGRAD, absorb_epilogues),
    Pass("restore_mm", AFTER_AUTOGRAD, restore_mm),  # the matmuls that were not absorbed
    Pass("open_epilogues", AFTER_AUTOGRAD, open_epilogues),
    Pass("unread_outputs", AFTER_AUTOGRAD, drop_unread_outputs),  # absorbing leaves some more
    Pass("matmul_norm", AFTER_AUTOGRAD, absorb_norms),
    Pass("ranges", AFTER_AUTOGRAD, compute_in_ranges),  # now that unread rows are not written
    Pass("paired_sums", AFTER_AUTOGRAD, pair_sums),
    Pass("overwritten_inputs", AFTER_AUTOGRAD, keep_overwritten, required=True),
    Pass("casts", AFTER_AUTOGRAD, merge_casts),
    Pass("saved_views", AFTER_AUTOGRAD, track_saved_views, required=True),
    Pass("shared_gradients", AFTER_AUTOGRAD, separate_gradients, required=True),
    Pass("aliased_operands", AFTER_AUTOGRAD, separate_operands, required=True),
    # Last, because no pass before it expects a call that writes.
    Pass("write_back", AFTER_AUTOGRAD, write_back_last, required=True),
]
