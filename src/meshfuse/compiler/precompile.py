"""Compiling a graph's kernels side by side, before its first call would compile them one by one.

Each kernel operator runs on tensors without memory, which tells what it will launch. Compiling is
mostly the work of MLIR, LLVM and the assembler, and those release Python's lock.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.arguments import arguments_of
from meshfuse.graph.values import example, tensors_in
from meshfuse.ops.registration import LAUNCHERS


class _UnknownSizeError(Exception):
    """A size depends on the data, so the tiles are not known yet."""


def _number(value: Any) -> Any:
    if (hint := internals.size_hint(value) if isinstance(value, torch.SymInt) else value) is None:
        raise _UnknownSizeError
    return hint


def _stand_in(node: Node) -> Any:
    if not isinstance(value := example(node), torch.Tensor):
        return None if value is None else _number(value)
    shape, strides = ([*map(_number, sizes)] for sizes in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def launches_of(calls: list[Node]) -> dict[str, Callable[[], Any]]:
    """The distinct launches that the calls will make, each with a function that compiles it."""
    from meshfuse.kernels.runtime.launch import rehearsing

    with internals.plain_eager_mode(), rehearsing() as launches:
        for call in calls:
            try:
                arguments = map_arg(tuple(arguments_of(call).values()), _stand_in)
            except _UnknownSizeError:
                continue
            LAUNCHERS[call.target](*arguments)  # type: ignore[index]
    return launches


def precompile(module: GraphModule) -> None:
    calls = [node for node in module.graph.nodes if node.target in LAUNCHERS]
    devices = {part.device for call in calls for part in tensors_in(example(call))}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        return
    import triton

    with torch.cuda.device(device):
        launches = launches_of(calls)
        triton.runtime.driver.active.get_current_target()  # starts it before the threads race to
    threads = internals.compile_threads()
    # A kernel that fails to compile here fails again at its launch, which then raises.
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        for compile_one in launches.values():
            pool.submit(compile_one)
