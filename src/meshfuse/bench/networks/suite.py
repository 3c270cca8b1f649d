"""The suites `networks` and `compile`: which network runs in which precision and mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Literal

import torch

from meshfuse import internals
from meshfuse.bench import cold
from meshfuse.bench.cases import Case
from meshfuse.bench.comparing import beside_stock
from meshfuse.bench.job import Job
from meshfuse.bench.networks.parts import Built
from meshfuse.bench.results import Result


@dataclass(frozen=True)
class Network:
    name: str
    # As "module:function". It is imported late, since PyTorch Geometric takes seconds to load.
    builder: str
    # Autocast is to bfloat16. A network in "bfloat16" comes converted from its builder.
    precision: Literal["autocast", "TF32", "bfloat16"] = "autocast"
    with_inference: bool = False
    takes_gradient: bool = False  # inside its forward pass
    peers: str | None = None  # the function that finds other people's kernels for the same work
    reference: torch.dtype = torch.float64  # float32 where float64 does not fit in 80 GB
    training: bool = True
    device: str = "cuda"
    small: bool = False

    def build(self) -> Built:
        """The model and its arguments: the same random numbers each time."""
        torch.manual_seed(0)
        return resolve_name(f"{__package__}.{self.builder}")(self.device, self.small)

    @contextmanager
    def modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.training))
            if self.precision == "autocast":
                stack.enter_context(
                    torch.autocast(self.device, torch.bfloat16, cache_enabled=False)
                )
            elif self.precision == "TF32":
                before = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("high")
            if self.takes_gradient:
                stack.enter_context(internals.tracing_autograd())
            yield

    def measure(self, job: Job) -> Result:
        model, arguments = self.build()
        peers = {}
        if self.peers and self.device == "cuda":
            peers = resolve_name(f"{__package__}.{self.peers}")(model, arguments)
        with self.modes():
            return beside_stock(job, model, arguments, reference=self.reference, peers=peers)


_ATTENTION = Network("", "", "bfloat16", with_inference=True, peers="attention:anemoi_peer")
NETWORKS = [
    replace(_ATTENTION, name="attention_mesh", builder="attention:mesh"),
    replace(
        _ATTENTION, name="attention_decoder", builder="attention:decoder", reference=torch.float32
    ),
    Network("aifs_processor", "aifs:processor"),
    Network("aifs_encoder", "aifs:encoder", reference=torch.float32),
    Network("transformer_conv", "geometric:transformer_conv"),
    Network("gatv2", "geometric:gatv2"),
    Network("pna", "geometric:pna"),
    Network("graph_lam", "graph_lam:meps"),
    Network("schnet_energy", "schnet:energy", "TF32"),
    Network("schnet_forces", "schnet:forces", "TF32", takes_gradient=True),
    Network("gino_decoder", "gino:decoder"),
    Network("meshgraphnet", "meshgraphnet:processor"),
    Network("meshgraphnet_half", "meshgraphnet:half_processor", "bfloat16", with_inference=True),
]


def steps() -> list[Case]:
    cases = []
    for network in NETWORKS:
        cases.append(Case(f"{network.name}, training", network.measure))
        if network.with_inference:
            inference = replace(network, training=False)
            cases.append(Case(f"{network.name}, inference", inference.measure))
    return cases


def compiles() -> list[Case]:
    """The first training step of each network."""
    return [cold.case(network.name, network) for network in NETWORKS]
