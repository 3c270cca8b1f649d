"""The `torch.compile` backend: rewrite Dynamo's graph, then hand it to Inductor."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.fx import GraphModule

from meshfuse import internals
from meshfuse.compiler.caches import keyed_by_our_source
from meshfuse.compiler.garbage import without_full_collections
from meshfuse.compiler.log import log_after_autograd, log_before_autograd, logger
from meshfuse.compiler.options import read_options
from meshfuse.compiler.pipeline import after_autograd, rewrite, split_off_prologue
from meshfuse.compiler.precompile import precompile
from meshfuse.compiler.second_order.diversion import twice_differentiable
from meshfuse.compiler.second_order.replay import replay_of
from meshfuse.graph.decisions import Record, source_line
from meshfuse.kernels import open_linear as template
from meshfuse.ops.concat_split import cat_in_place
from meshfuse.ops.open_linear import open_linear
from meshfuse.ops.registration import CALL_SITES, KERNEL_OPERATORS
from meshfuse.passes.budget.choice import choose_saved
from meshfuse.passes.retrace import is_retraced, saving_less
from meshfuse.workarounds.cached_floats import without_stale_floats
from meshfuse.workarounds.loop_order import writes_stay_ordered
from meshfuse.workarounds.negative_bit import (
    as_eager_code,
    reader_of_negated_input,
    resolve_gradients,
)
from meshfuse.workarounds.saved_strides import keep_saved_strides
from meshfuse.workarounds.slow_log import operators_named_briefly
from meshfuse.workarounds.traced_functions import gradient_through_function

internals.call_directly(KERNEL_OPERATORS, CALL_SITES, home=__name__)
internals.lower_as_concatenation(cat_in_place)
internals.lower_as_linear_template(
    open_linear, template.SOURCE, template.programs, template.settings
)


def _communicates(module: GraphModule) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(internals.is_collective(n.target) for graph in graphs for n in graph.nodes)


def _adjusted(config: dict[str, Any], module: GraphModule, calls_ours: bool) -> dict[str, Any]:
    """Inductor's settings, with those that this graph needs."""
    if _communicates(module):
        config = internals.OVERLAP | config
    if calls_ours and internals.inductor_flag(config, "cpp_wrapper"):
        logger.warning("cpp_wrapper is off for this graph: it cannot call meshfuse's operators")
        config["cpp_wrapper"] = False  # it mixes up the results of an operator that omits some
    if internals.inductor_flag(config, "fx_wrapper"):
        logger.warning("fx_wrapper is off: it cannot call meshfuse's operators")
        config["fx_wrapper"] = False  # always, since any graph may gain one after autograd
    return config


@without_full_collections()
def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    settings, config = read_options(mode, options)
    if gradient := gradient_through_function(module):
        reason = f"the gradient at {source_line(gradient)} passes through an autograd.Function"
        logger.warning("this function runs eagerly: %s", reason)
        internals.skip_frame(reason)
    record = Record()
    replay = replay_of(module, partial(compile_graph, mode=mode, options=options))
    rewrite(module, settings, record)
    if reader_of_negated_input(module):
        log_before_autograd(record)
        logger.warning("this graph runs eagerly: an input has the negative bit; see resolve_neg()")
        return as_eager_code(module)
    module, masks = replay.with_masks(module) if replay else (module, [])
    calls_ours = any(call.is_ours for call in record.after)
    config = _adjusted(config, module, calls_ours)
    prologue, module, inputs = split_off_prologue(module, inputs, settings, record)
    log_before_autograd(record)
    has_wrappers = any(map(internals.is_wrapper, inputs))
    is_rewritten = calls_ours or bool(record.applied)
    has_gradient = is_retraced(module)

    is_part = any(getattr(value, "grad_fn", None) for value in inputs)
    choose = partial(choose_saved, is_part=is_part)

    @contextmanager
    def edited(graph: GraphModule, kind: internals.GraphKind) -> Iterator[None]:
        done = after_autograd(
            graph,
            kind,
            settings,
            has_wrappers=has_wrappers,
            is_rewritten=is_rewritten,
            has_gradient=has_gradient,
        )
        log_after_autograd(done, kind)
        precompile(graph)
        with operators_named_briefly(), writes_stay_ordered():
            yield

    with (
        keyed_by_our_source(sorted(settings.disabled), is_part),
        without_stale_floats(module),
        saving_less(module),
        internals.choosing_saved_values(choose),
    ):
        compiled = internals.compile_with_inductor(module, inputs, config, edited)
    compiled = internals.without_dynamo_switch(compiled) if replay else compiled
    compiled = prologue.before(keep_saved_strides(module, resolve_gradients(module, compiled)))
    return twice_differentiable(compiled, replay, prologue, masks) if replay else compiled
