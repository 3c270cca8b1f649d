"""Registered and higher-order operators: their names and schemas."""

from typing import Any

import torch


def wraps_writing_operator(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "auto_functionalized_v2"


def wraps_triton_kernel(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "triton_kernel_wrapper_functional"


def triton_kernel_name(node: torch.fx.Node) -> str | None:
    """The name of the user's Triton kernel that a captured call launches, if it does."""
    if not is_higher_order(node.target) or "kernel_idx" not in node.kwargs:
        return None
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernel: Any = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]
    while hasattr(kernel, "fn"):  # through the autotuner and the JIT
        kernel = kernel.fn
    return str(kernel.__name__)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


def is_operator(target: Any, operator: Any) -> bool:
    """Whether `target` is `operator`, or the packet that Dynamo may record in its place."""
    return target is operator or target is operator.overloadpacket


def operator_name(target: Any) -> tuple[str, str] | None:
    """The namespace and name of a registered operator or packet of overloads."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return None
    namespace, name = target._qualified_op_name.split("::")
    return namespace, name


def argument_names(target: Any) -> list[str]:
    """Of an overload, or of the default overload of a packet."""
    overload = target if isinstance(target, torch._ops.OpOverload) else target.default
    return [argument.name for argument in overload._schema.arguments]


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
