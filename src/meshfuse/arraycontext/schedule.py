"""One order for the collectives of all ranks.

grudge sends to its neighbours only, but every rank must take part in an `all_to_all`. A rank that
has no share in an exchange, such as one without elements of that volume, joins with nothing.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from meshfuse.arraycontext.tracing import TracingError

Messages = dict[int, list[tuple[int, ...]]]  # for each peer: each one's tag, serial and bytes


@dataclass(frozen=True)
class Collective:
    """One rank's part in an exchange, or in a reduction over all ranks."""

    dtype: torch.dtype
    sent: Messages = field(default_factory=dict)
    received: Messages = field(default_factory=dict)
    reduction: tuple[str, tuple[int, ...]] | None = None  # the operation and the shape


def _is_answered(rank: int, ready: dict[int, Collective]) -> bool:
    own = ready[rank]
    return all(
        peer in ready
        and ready[peer].received.get(rank) == own.sent.get(peer)
        and ready[peer].sent.get(rank) == own.received.get(peer)
        for peer in own.sent.keys() | own.received.keys()
    )


def _next_round(heads: dict[int, Collective], size: int) -> dict[int, Collective]:
    """The ranks whose next collective can complete now."""
    if len(heads) == size and heads[0].reduction and all(h == heads[0] for h in heads.values()):
        return heads
    for dtype in dict.fromkeys(head.dtype for head in heads.values()):
        ready = {r: head for r, head in heads.items() if head.dtype == dtype and not head.reduction}
        while stuck := [rank for rank in ready if not _is_answered(rank, ready)]:
            for rank in stuck:
                del ready[rank]
        if ready:
            return ready
    return {}


def idle_rounds(plans: Sequence[Sequence[Collective]], rank: int) -> list[tuple[int, torch.dtype]]:
    """For each exchange that `rank` only attends: how many of its own come first, and the dtype."""
    queues, idle = [deque(plan) for plan in plans], []
    while heads := {at: queue[0] for at, queue in enumerate(queues) if queue}:
        if not (ready := _next_round(heads, len(plans))):
            waiting = "; ".join(f"rank {at} is at {head}" for at, head in list(heads.items())[:4])
            raise TracingError(
                f"the ranks' messages do not match in a compiled function: {waiting}"
            )
        if rank not in ready:
            idle.append((len(plans[rank]) - len(queues[rank]), next(iter(ready.values())).dtype))
        for at in ready:
            queues[at].popleft()
    return idle
