"""A rank's place among the others, and the few collectives that the applications need."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuse.distributed.launchers import timeout

Value = TypeVar("Value")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@dataclass(frozen=True)
class World:
    """Ranks that work together. By default, one alone."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=best_device)
    group: dist.ProcessGroup | None = None
    sharing: int = 1  # how many ranks use this device

    def __deepcopy__(self, _memo: Any) -> "World":
        return self

    def sum(self, values: Tensor) -> Tensor:
        """Over the ranks, as a new tensor without a gradient."""
        return self._reduce(values, dist.ReduceOp.SUM)

    def min(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.MIN)

    def _reduce(self, values: Tensor, operation: Any) -> Tensor:
        result = values.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(result, operation, self.group)
        return result


def wait_for_all(world: World) -> None:
    world.sum(torch.zeros(1))


def sum_gradients(world: World, parameters: Iterable[Tensor]) -> None:
    """In place, by one collective. The same parameters must have a gradient on every rank."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if world.size > 1 and grads:
        totals = world.sum(torch.cat([grad.flatten() for grad in grads]))
        for grad, total in zip(grads, totals.split([g.numel() for g in grads]), strict=True):
            grad.copy_(total.view(grad.shape))


def from_first(world: World, compute: Callable[[], Value]) -> Value:
    """Rank 0 computes it for all, so that they agree whatever their machines."""
    if world.size == 1 or dist.get_backend(world.group) == "fake":
        return compute()
    box: list[Any] = [compute() if world.rank == 0 else None]
    dist.broadcast_object_list(box, group_src=0, group=world.group)
    return box[0]


def first_problem(world: World, problem: str | None) -> str | None:
    """That of the lowest rank that has one, on all ranks."""
    if world.size == 1 or not world.sum(torch.tensor(int(bool(problem)), device=world.device)):
        return problem
    problems: list[Any] = [None] * world.size
    dist.all_gather_object(problems, problem, world.group)
    return next(filter(None, problems))


def gather(world: World, values: Tensor) -> list[Tensor]:
    """On rank 0, each rank's tensor on the CPU; elsewhere, none. They may differ in their sizes."""
    values = values.detach().cpu().contiguous()
    shapes = torch.zeros(world.size, values.ndim, dtype=torch.int64)
    shapes[world.rank] = torch.tensor(values.shape)
    parts = [values, *(values.new_empty(shape) for shape in world.sum(shapes)[1:].tolist())]
    if world.rank and values.numel():
        dist.send(values, group=world.group, group_dst=0)
    for source, part in enumerate(parts if world.rank == 0 else []):
        if source and part.numel():
            dist.recv(part, group=world.group, group_src=source)
    return parts if world.rank == 0 else []


def team(world: World, size: int) -> World:
    """Cut the whole job into runs of `size` ranks, and return this rank's."""
    wait_for_all(world)  # one that has failed by now would break the meeting, noisily
    group = dist.new_subgroups(size, timeout=timeout())[0] if size > 1 else None
    return replace(world, rank=world.rank % size, size=size, group=group)
