"""Functional collectives, the form of communication that a graph can hold."""

from typing import Any

import torch

from meshfuse.internals.operators import operator_name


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
