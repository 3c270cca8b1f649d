"""Inductor: its settings, its entry point, and hooks into its code generation."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import fx

from meshfuse.internals.patching import replaced

GraphKind = Literal["inference", "forward", "backward"]
GraphHook = Callable[[fx.GraphModule, GraphKind], AbstractContextManager[None]]

# Inductor's settings that start each collective early and wait for it late.
OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}

# `x[indices]`, for which Inductor generates no check of bounds.
UNCHECKED_INDEX: Any = torch.ops.aten._unsafe_index.Tensor


def inductor_config(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings for a mode and options, checked as `torch.compile` checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, dict(options), None).config)


def inductor_flag(config: Mapping[str, Any], name: str) -> bool:
    """One of Inductor's flags, from `config`, or else as the program or its environment set it."""
    from torch._inductor import config as defaults

    return bool(config.get(name, getattr(defaults, name)))


def keeping_order_of_resized_loops() -> AbstractContextManager[Any]:
    """Have a loop that gets new ranges still wait for the writes that it was to follow."""
    from torch._inductor.scheduler import SchedulerNode

    recompute = SchedulerNode.recompute_size_and_body

    def recompute_in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        earlier = [dep for dep in node.read_writes.reads if type(dep).__name__ != "MemoryDep"]
        recompute(node, *args, **kwargs)
        for dep in earlier:
            node.add_fake_dep(dep)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    return replaced(SchedulerNode, "recompute_size_and_body", recompute_in_order)


def printing_operators_as(describe: Callable[[Any, Any, Any], str]) -> AbstractContextManager[Any]:
    """Have Inductor's log and errors show a call as `describe(target, args, kwargs)`."""
    from torch._inductor.exc import OperatorIssue

    return replaced(OperatorIssue, "operator_str", staticmethod(describe))


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any], around: GraphHook
) -> Any:
    """Compile `module`. Each graph that autograd gives is built inside `around(graph, kind)`."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    general: Any = torch.compiler.config
    tag = general.cache_key_tag  # a backward may be compiled later, when it is first called

    def inner_compile(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        trained: GraphKind = "backward" if kwargs.get("is_backward") else "forward"
        kind: GraphKind = "inference" if kwargs.get("is_inference") else trained
        with around(graph, kind), general.patch(cache_key_tag=tag):
            return compile_fx_inner(graph, *args, **kwargs)

    return compile_fx(module, inputs, inner_compile=inner_compile, config_patches=config)


def traced_kwargs(call: fx.Node) -> Any:
    """The fake values of the call's keyword arguments before any pass ran, or None."""
    return call.meta.get("eager_input_vals", (None, None))[1]


def remove_no_ops(module: fx.GraphModule) -> None:
    """Remove now the copies and casts that Inductor would remove later."""
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    remove_noop_ops(module.graph)


def compile_threads() -> int:
    """How many kernels Inductor compiles at once."""
    from torch._inductor.async_compile import get_compile_threads

    return get_compile_threads()


def _fixed_layouts(call: Any) -> list[Any] | None:
    """The layouts of the tensors that an operator is called with, unless anything is symbolic."""
    from torch._inductor import ir

    layouts = [operand.get_layout() for operand in call.inputs]
    if any(type(layout) not in (ir.FixedLayout, ir.NonOwningLayout) for layout in layouts):
        return None
    numbers = [n for layout in layouts for n in (*layout.size, *layout.stride, layout.offset)]
    numbers += [n.node.expr if hasattr(n, "node") else n for n in call.constant_args]
    is_symbolic = any(getattr(number, "free_symbols", None) for number in numbers)
    return None if is_symbolic or call.kwargs else layouts


def call_directly(
    implementations: Mapping[Any, Callable[..., Any]],
    call_sites: Mapping[Any, Callable[..., Any]],
    home: str,
) -> None:
    """Have Inductor's generated code call these operators' functions, skipping the dispatcher.

    Where sizes are fixed, it goes through a call site (`kernels.runtime.call_sites`) if the
    operator has them. That code imports the module `home`, for a process that loads it without
    having compiled.
    """
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom
    from torch._inductor.virtualized import V

    def write_call(node: Any, write_line: Callable[[str], None]) -> None:
        at_the_top = V.graph.wrapper_code.add_import_once
        at_the_top(f"import {home}")
        result, operator = node.get_name(), node.python_kernel_name
        arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
        if node.op_overload in call_sites and (layouts := _fixed_layouts(node)):
            names = [operand.get_name() for operand in node.inputs]
            site, buffers = f"site_{result}", ", ".join(names)
            # Graphs with equal code share their module, so the code has to show the layouts.
            at_the_top(f"{site} = {operator}.call_site({names})  # {', '.join(map(str, layouts))}")
            write_line(f"{result} = {site}.play({buffers})")
            write_line(f"if {result} is None: {result} = {site}.run([{buffers}], {arguments})")
        else:
            write_line(f"{result} = {operator}.directly({arguments})")
        for output in node.outputs:  # the fake implementation is the code that allocates them
            if output is not None:
                output.skip_size_stride_alignment_checks = True

    for operator, function in implementations.items():
        operator.directly, operator.call_site = function, call_sites.get(operator)
        name = f"torch.ops.{operator}"
        custom.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = custom.CustomCodegen(python=write_call)


def lower_as_concatenation(operator: Any) -> None:
    """Have Inductor compute each piece of `operator(pieces, axis)` straight into the result."""
    from torch._inductor import ir, lowering

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def concatenate(pieces: list[Any], axis: int) -> Any:
        return ir.TensorBox(ir.ConcatKernel.create(pieces, axis))


def lower_as_linear_template(
    operator: Any, source: str, programs: Callable[..., Any], settings: Callable[..., Any]
) -> None:
    """Have Inductor generate `operator(x, weight, bias)` from the template of a Triton kernel.

    `settings(width, depth, has_bias)` gives its constants. Nothing is timed.
    """
    from torch._inductor import ir, lowering

    @functools.cache
    def template() -> Any:
        from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate

        name = operator.name().replace("::", "_")
        return TritonTemplate(name=name, grid=SymbolicGridFn(programs), source=source)

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def generate(*operands: Any) -> Any:
        x, weight, *bias = given = [
            ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(each))
            for each in operands
            if each is not None
        ]
        width, depth = map(int, weight.get_size())
        layout = ir.FixedLayout(
            x.get_device_or_error(), x.get_dtype(), [x.get_size()[0], weight.get_size()[0]]
        )
        choice = template().generate(tuple(given), layout, **settings(width, depth, bool(bias)))
        return choice.output_node()


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def cpp_compiler() -> str | None:
    """The C++ compiler that Inductor would use."""
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        return get_cpp_compiler()
    except InvalidCxxCompiler:
        return None
