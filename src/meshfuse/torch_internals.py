"""Every private or experimental PyTorch name that meshfuse uses: a new release changes this file.

Imports are inside the functions, because Dynamo and Inductor take seconds to load.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree

Phase = Literal["inference", "forward", "backward"]
GraphPass = Callable[[fx.GraphModule, Phase], None]

# Inductor's settings that start each collective early and wait for it late.
OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}

# `x[indices]`, for which Inductor generates no check of bounds.
UNCHECKED_INDEX: Any = torch.ops.aten._unsafe_index.Tensor

# What Inductor's generated code calls: each takes a fraction of its public form's time. A build of
# PyTorch without CUDA lacks the first two, and never needs them.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
empty_on_current_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
without_autocast: Any = torch._C._DisableAutocast
shares_memory: Any = torch._C._is_alias_of  # type: ignore[attr-defined]


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo import register_backend as register

    register(backend, name=name)


def inductor_config(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings for a mode and options, checked as `torch.compile` checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, dict(options), None).config)


def inductor_flag(config: Mapping[str, Any], name: str) -> bool:
    """As `config` sets it, or else the program or its environment."""
    from torch._inductor import config as defaults

    return bool(config.get(name, getattr(defaults, name)))


@contextmanager
def _replaced(owner: type, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _writes_stay_ordered() -> AbstractContextManager[Any]:
    """To fuse two loops on a CPU, Inductor gives one of them the other's ranges.

    Before PyTorch 2.16 that loop then forgets which in-place writes it has to follow, and may read
    a tensor before a scatter has added to it.
    """
    from torch._inductor.scheduler import SchedulerNode

    recompute = SchedulerNode.recompute_size_and_body

    def recompute_in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        earlier = [dep for dep in node.read_writes.reads if type(dep).__name__ != "MemoryDep"]
        recompute(node, *args, **kwargs)
        for dep in earlier:
            node.add_fake_dep(dep)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    if torch.__version__ >= (2, 16):  # type: ignore[operator]
        return nullcontext()
    return _replaced(SchedulerNode, "recompute_size_and_body", recompute_in_order)


def _operators_named_briefly() -> AbstractContextManager[Any]:
    """For its log and its errors, Inductor prints a call's arguments, theirs, and so on.

    A result with two readers is printed twice, so this takes exponential time in a chain of opaque
    calls such as ours. PyTorch 2.11 does it for each operator that is new to it, even with no log.
    """
    from torch._inductor.exc import OperatorIssue

    brief = staticmethod(lambda target, _args, _kwargs: f"  target: {target}")
    return _replaced(OperatorIssue, "operator_str", brief, create=True)


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any], after_autograd: GraphPass
) -> Any:
    """Compile `module`; `after_autograd` sees each forward and backward graph before Inductor."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    general: Any = torch.compiler.config
    tag = general.cache_key_tag  # a backward may be compiled later, when it is first called

    def inner_compile(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        trained: Phase = "backward" if kwargs.get("is_backward") else "forward"
        after_autograd(graph, "inference" if kwargs.get("is_inference") else trained)
        with _operators_named_briefly(), _writes_stay_ordered(), general.patch(cache_key_tag=tag):
            return compile_fx_inner(graph, *args, **kwargs)

    return compile_fx(module, inputs, inner_compile=inner_compile, config_patches=config)


def result_positions(forward: fx.GraphModule) -> Sequence[int]:
    """Which of its outputs the program gets. Backward gets the others."""
    positions: Sequence[int] = forward.graph.output_node().meta.get("user_visible_output_idxs", ())
    return positions


def _autograd_metadata() -> Any:
    """What AOTAutograd knows of the graph that is being compiled."""
    return torch._guards.TracingContext.get().fw_metadata


def results_alias_inputs() -> dict[int, bool]:
    """For the position of each of the program's results among a forward graph's outputs: whether
    it is an input or a view of one in eager. AOTAutograd makes those anew, from the input."""
    known = _autograd_metadata()
    first = len(known.tokens) + known.num_mutated_inp_runtime_indices
    kinds = enumerate((info.output_type.name for info in known.output_info), first)
    return {at: kind in ("alias_of_input", "is_input") for at, kind in kinds}


def keep_saved_tensors() -> None:
    """Stop backward from reusing the memory of saved tensors, which `retain_graph` forbids."""
    if donated := _autograd_metadata().bw_donated_idxs:
        donated.clear()  # in place: with tensor subclasses, two records share this list


def wraps_writing_operator(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "auto_functionalized_v2"


def wraps_triton_kernel(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "triton_kernel_wrapper_functional"


def traced_kwargs(call: fx.Node) -> Any:
    """The fake values of its keyword arguments before any pass ran, or None."""
    return call.meta.get("eager_input_vals", (None, None))[1]


def remove_no_ops(module: fx.GraphModule) -> None:
    """The copies and casts that Inductor is about to remove."""
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    remove_noop_ops(module.graph)


def call_directly(implementations: Mapping[Any, Callable[..., Any]], home: str) -> None:
    """Have Inductor's generated code call these operators' functions, skipping the dispatcher.

    That code imports the module `home`, for a process that loads it without having compiled.
    """
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom
    from torch._inductor.virtualized import V

    def write_call(node: Any, write_line: Callable[[str], None]) -> None:
        V.graph.wrapper_code.add_import_once(f"import {home}")
        arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
        write_line(f"{node.get_name()} = {node.python_kernel_name}.directly({arguments})")
        for output in node.outputs:  # the fake implementation is the code that allocates them
            if output is not None:
                output.skip_size_stride_alignment_checks = True

    for operator, function in implementations.items():
        operator.directly = function
        name = f"torch.ops.{operator}"
        custom.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = custom.CustomCodegen(python=write_call)


def lower_as_concatenation(operator: Any) -> None:
    """Have Inductor compute each piece of `operator(pieces, axis)` straight into the result."""
    from torch._inductor import ir, lowering

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def concatenate(pieces: list[Any], axis: int) -> Any:
        return ir.TensorBox(ir.ConcatKernel.create(pieces, axis))


def tagged_caches(tag: str) -> AbstractContextManager[None]:
    """Add `tag` to the keys of PyTorch's compile caches."""
    config: Any = torch.compiler.config
    patch: AbstractContextManager[None] = config.patch(cache_key_tag=config.cache_key_tag + tag)
    return patch


def without_autograd_cache() -> AbstractContextManager[None]:
    """AOTAutograd then traces again, and adds its guards again."""
    from torch._functorch import config

    flags = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    patch: AbstractContextManager[None] = config.patch(flags)
    return patch


def is_precompiling() -> bool:
    """Whether PyTorch stores Inductor's result, to call it later in the place of the backend's."""
    from torch._functorch._aot_autograd.autograd_cache import should_bundle_autograd_cache

    return should_bundle_autograd_cache()


def store_as(wrapper: Callable[..., Any], compiled: Callable[..., Any]) -> None:
    """Have `aot_compile` store `compiled` for `wrapper`, which is thus not in its file."""
    vars(wrapper)["serialize"] = getattr(compiled, "serialize", None)


def saved_tensor_hooks() -> Any:
    """The innermost pair of functions to pack and unpack, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def never_compiled_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike with `torch.compiler.disable`, a caller that is compiled may still take it in."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def mark_varying(tensor: torch.Tensor, axis: int) -> None:
    """Have a graph that takes `tensor` compiled for any length of `axis`, from the first call."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, axis)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def addmm_activation(
    bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, is_gelu: bool, out: torch.Tensor
) -> None:
    """ReLU, or on a GPU the tanh form of GELU, in the epilogue of cuBLASLt's product."""
    torch._addmm_activation(bias, left, right, use_gelu=is_gelu, out=out)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU, in one launch for dozens of dense tensors."""
    torch._foreach_copy_(targets, sources)


def allows_tf32() -> bool:
    """The older flags raise an error once a program has set this one."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def has_amx(dtype: torch.dtype) -> bool:
    """Whether this CPU has Intel's matrix units for a half-precision `dtype`."""
    is_bfloat16 = dtype == torch.bfloat16
    return torch.cpu._is_amx_tile_supported() if is_bfloat16 else torch.cpu._is_amx_fp16_supported()


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_plain_fake(value: Any) -> bool:
    """Whether `value` stands for a dense tensor, and no subclass or functorch wrapper."""
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def subclass_name(example: Any) -> str | None:
    """Of the tensor subclass that `example` stands for, if any."""
    is_subclass = isinstance(example, torch.Tensor) and type(example) is not FakeTensor
    return type(example).__name__ if is_subclass else None


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    from torch.autograd import forward_ad

    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for a batch, as the gradients of a vectorised Jacobian do."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def is_wrapper(value: Any) -> bool:
    """Whether it is a tensor such as `DTensor`, of which a compiled graph sees the inner ones."""
    return hasattr(value, "__tensor_flatten__")


def storage_keys(tensor: torch.Tensor) -> set[int]:
    """Numbers that two example tensors share if and only if they share memory."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return {
            key for part in inner if isinstance(part, torch.Tensor) for key in storage_keys(part)
        }
    return {tensor.untyped_storage()._cdata} if torch._C._has_storage(tensor) else {id(tensor)}


def run_on_examples(function: Callable[..., Any], arguments: Sequence[Any], near: Any) -> Any:
    """Call `function` on fake tensors, in the fake mode of the tensor `near`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_hooks

    # The caller's hooks would see what it saves, and those of a `checkpoint` count them.
    with near.fake_mode, enable_python_dispatcher(), without_autocast(), without_hooks():
        # Later writes may have left an example's autograd history unusable.
        leaves = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), arguments)
        return function(*leaves)


def view_again(target: Any, args: Any, kwargs: Any, near: Any) -> Any:
    """On fake tensors, as Inductor will: it copies where the strides allow no `view`."""
    aten, shapes = torch.ops.aten, near.fake_mode.shape_env
    if target in (aten.view.default, aten._unsafe_view.default):
        target = aten.reshape.default
    with shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext(), torch.no_grad():
        return run_on_examples(partial(target, **kwargs), args, near)


def example_like(model: Any, shape: Sequence[int]) -> Any:
    """A contiguous fake tensor that is otherwise as `model`."""
    kind: Any = {"dtype": model.dtype, "requires_grad": model.requires_grad}
    if all(type(size) is int for size in shape) and not torch._C._len_torch_dispatch_stack():
        meta = torch.empty(shape, device="meta", **kind)  # in a fifth of the fake mode's time
        return type(model)(model.fake_mode, meta, model.device)
    with model.fake_mode:
        return torch.empty(shape, device=model.device, **kind)


def copy_captured(module: fx.GraphModule) -> fx.GraphModule:
    """A copy whose inputs may change. Dynamo reads those of its own again, afterwards."""
    graph = fx.Graph()
    copies: dict[Any, Any] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node, copy in copies.items():
        if hasattr(node, "_dynamo_source"):
            copy._dynamo_source = node._dynamo_source
    twin = fx.GraphModule(module, graph)
    twin.meta.update(module.meta)
    vars(twin).update(vars(module) | vars(twin))  # what Dynamo has added
    return twin


def adopt_input(placeholder: fx.Node, example: Any) -> Any:
    """Make a new input of a fixed size pass for Dynamo's, and return what to compile it with."""
    from torch._dynamo.source import ConstantSource

    placeholder.meta["example_value"] = example
    placeholder._dynamo_source = ConstantSource(placeholder.name)
    context = torch._guards.TracingContext.try_get()
    with (context and context.fake_mode) or example.fake_mode:
        return torch.empty(size_hints(example.shape), dtype=example.dtype, device=example.device)


def new_fake_mode() -> Any:
    """For the examples of a graph that Dynamo did not capture. Caches need its `ShapeEnv`."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def fake_tensor(mode: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    from torch._subclasses.fake_tensor import FakeTensor

    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), device)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the call that was traced, without a guard; None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def size_hints(sizes: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
    """For sizes or strides that do not depend on data."""
    return tuple(size_hint(size) or 0 for size in sizes)


def known_true(condition: Any) -> bool:
    """Whether a symbolic condition holds at every size, without a guard."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


def is_collective(target: Any) -> bool:
    """Whether `target` starts an exchange between ranks."""
    name = operator_name(target)
    return name is not None and "c10d" in name[0] and name[1] != "wait_tensor"


def group_name(group: Any) -> str:
    """How a graph names a process group; None is the whole job."""
    from torch.distributed import _functional_collectives  # noqa: F401  registers their gradients

    group = group or torch.distributed.group.WORLD
    return group.group_name


def all_to_all(rows: torch.Tensor, incoming: list[int], outgoing: list[int], group: str) -> Any:
    return torch.ops._c10d_functional.all_to_all_single(rows, incoming, outgoing, group)


def wait(pending: torch.Tensor) -> Any:
    return torch.ops._c10d_functional.wait_tensor(pending)


def collective_operator(name: str) -> Any:
    """Such as "all_reduce" or "wait_tensor", as the target of a node."""
    return getattr(torch.ops._c10d_functional, name).default


def start_fake_group(rank: int, size: int) -> None:
    """Be one rank of many, whose collectives return at once and receive nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


def compile_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def is_operator(target: Any, operator: Any) -> bool:
    """Dynamo may record an overload's packet in its place."""
    return target is operator or target is operator.overloadpacket


def operator_name(target: Any) -> tuple[str, str] | None:
    """The namespace and name of a registered operator or packet of overloads."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return None
    namespace, name = target._qualified_op_name.split("::")
    return namespace, name


def overloads(namespace: str, name: str) -> list[Any]:
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


def writes_a_tensor(overload: Any) -> bool:
    """Whether the schema declares a write to a tensor other than an `out=`."""
    return any(
        argument.is_write and not argument.is_out and "Tensor" in str(argument.type)
        for argument in overload._schema.arguments
    )


def returns_a_view(target: Any) -> bool:
    is_operator = isinstance(target, torch._ops.OpOverload)
    return is_operator and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def mode_switch(target: Any) -> str | None:
    """Which of the switches that come in pairs `target` is: "grad", "enter" or "exit"."""
    from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

    switches = ((torch._C._set_grad_enabled, "grad"), (_enter_autocast, "enter"))
    return next(
        (kind for known, kind in (*switches, (_exit_autocast, "exit")) if target is known), None
    )


def cpu_allocations(step: Callable[[], Any]) -> list[int]:
    """The bytes that `step` allocates (negative: frees) on the CPU, in order."""
    # The legacy profiler, since the newer one prints to the terminal as it starts and stops.
    profiler = torch._C._profiler
    flags = (False, True, False, False, False)  # only profile_memory
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, *flags, profiler._ExperimentalConfig()
    )
    autograd: Any = torch.autograd
    autograd._enable_profiler_legacy(config)
    try:
        step()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]


def set_default_cache_folder() -> None:
    """Put it in `TORCHINDUCTOR_CACHE_DIR`, even if it then cannot be made."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    cache_dir()


def inductor_errors() -> tuple[type[Exception], ...]:
    from torch._inductor.exc import CppCompileError, InductorError

    return CppCompileError, InductorError


def cpp_compiler() -> str | None:
    """The C++ compiler that Inductor would use."""
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        return get_cpp_compiler()
    except InvalidCxxCompiler:
        return None


def uncompiled(fn: Any) -> Any:
    """What `fn` calls, if it was made by `torch.compile` or had its `compile` method called."""
    from torch._dynamo.eval_frame import innermost_fn

    fn = getattr(fn, "_orig_mod", fn)
    return fn._call_impl if getattr(fn, "_compiled_call_impl", None) else innermost_fn(fn)


def tree_leaves(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dictionaries, and their structure."""
    return _pytree.tree_flatten(value)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def spread(prefix: Any, structure: Any) -> list[Any] | None:
    """A value for each leaf of `structure`, from a shallower tree; None if that does not fit."""
    return _pytree._broadcast_to_and_flatten(prefix, structure)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, value)
