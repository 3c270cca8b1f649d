"""The `torch.compile` backend: rewrite Dynamo's graph, then hand it to Inductor."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.compiler.cache_folders import naming_cache_faults
from meshfuse.compiler.caches import sound_caches
from meshfuse.compiler.options import read_options
from meshfuse.compiler.pipeline import after_autograd, rewrite
from meshfuse.diagnostics.report import Report
from meshfuse.graph.decisions import Record
from meshfuse.internals import Phase
from meshfuse.ops.concat_split import cat_in_place
from meshfuse.ops.registration import KERNEL_OPERATORS
from meshfuse.passes.lower.prologue import split_off_joins
from meshfuse.workarounds.negative_bit import (
    as_eager_code,
    reader_of_negated_input,
    resolve_gradients,
)
from meshfuse.workarounds.saved_strides import keep_saved_strides

logger = logging.getLogger("meshfuse")
internals.call_directly(KERNEL_OPERATORS, home=__name__)
internals.lower_as_concatenation(cat_in_place)


def _communicates(module: GraphModule) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(internals.is_collective(n.target) for graph in graphs for n in graph.nodes)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    settings, config = read_options(mode, options)
    record = Record()
    rewrite(module, settings, record)
    logger.info("compiled a graph\n%s", Report(record))
    if reader_of_negated_input(module):
        logger.warning("this graph runs eagerly: an input has the negative bit; see resolve_neg()")
        return as_eager_code(module)
    if _communicates(module):
        config = internals.OVERLAP | config
    calls_ours = any(call.is_ours for call in record.after)
    if calls_ours and internals.inductor_flag(config, "cpp_wrapper"):
        logger.warning("cpp_wrapper is off for this graph: it cannot call meshfuse's operators")
        config["cpp_wrapper"] = False  # it mixes up the results of one that leaves some out
    if internals.inductor_flag(config, "fx_wrapper"):
        logger.warning("fx_wrapper is off: it cannot call meshfuse's operators")
        config["fx_wrapper"] = False  # which any graph may gain after autograd
    prologue, module, inputs = split_off_joins(module, inputs)
    has_wrappers = any(map(internals.is_wrapper, inputs))

    def edit(graph: GraphModule, phase: Phase) -> None:
        if calls_ours or record.applied:
            # We may save tensors where stock saves only inputs. If backward reused their memory,
            # a later `backward(retain_graph=True)` would be an error that stock does not have.
            internals.keep_saved_tensors()
        after_autograd(graph, phase, has_wrappers)

    with naming_cache_faults(), sound_caches(module):
        compiled = internals.compile_with_inductor(module, inputs, config, edit)
    return prologue.before(keep_saved_strides(module, resolve_gradients(module, compiled)))
