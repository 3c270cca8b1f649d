"""Being one rank of many without the others."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from meshfuse import internals
from meshfuse.distributed import World


@contextmanager
def simulated(rank: int, size: int) -> Iterator[World]:
    """Collectives return at once, with whatever their buffers held."""
    internals.start_fake_group(rank, size)
    try:
        yield World(rank, size, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
