"""Two ranks with a mesh each: DistributedDataParallel's gradients are the mean of eager's."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

from support import compile_for_real, graph
from support.networks import Network

RANKS = 2


def train(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    network = Network(width=256, hidden=256)
    meshes = [graph(4, 9, 256, grad=False) for _ in range(RANKS)]

    def loss(fn, mesh):
        return sum(output.sin().sum() for output in fn(*mesh))

    mean = sum(loss(network, mesh) for mesh in meshes) / RANKS
    expected = torch.autograd.grad(mean, list(network.parameters()))
    # Small buckets, so that Dynamo cuts the graph in several.
    parallel = torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=1)
    loss(compile_for_real(parallel), meshes[rank]).backward()
    assert (
        counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"] > 2
    )
    actual = tuple(parameter.grad for parameter in network.parameters())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert "meshfuse.kernels.norm.forward" in sys.modules
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), RANKS)
