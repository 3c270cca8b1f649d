"""One mesh over many ranks, on `torch.distributed`. See docs/distributed.md."""

from meshfuse.distributed.halo import Halo
from meshfuse.distributed.launchers import LaunchError
from meshfuse.distributed.partitioning import Part, partition, partition_bipartite
from meshfuse.distributed.startup import start
from meshfuse.distributed.world import World

__all__ = ["Halo", "LaunchError", "Part", "World", "partition", "partition_bipartite", "start"]
