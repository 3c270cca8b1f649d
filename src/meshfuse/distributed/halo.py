"""The exchange of rows between neighbouring ranks: differentiable, and one node in a graph."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshfuse import internals


class Halo(nn.Module):
    """Sends the rows `sent`, the first `send_counts[0]` of them to rank 0 and so on.

    `receive_counts[r]` come from rank r. All of `group` must make each call, and its backward.
    """

    def __init__(
        self,
        sent: Tensor,
        send_counts: Sequence[int],
        receive_counts: Sequence[int],
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.send_counts = [int(count) for count in send_counts]
        self.receive_counts = [int(count) for count in receive_counts]
        self.received = sum(self.receive_counts)
        if sent.shape != (sum(self.send_counts),):
            raise ValueError(
                f"sent must list the {sum(self.send_counts)} rows that send_counts add up to, "
                f"got the shape {tuple(sent.shape)}"
            )
        self.sent = nn.Buffer(sent, persistent=False)
        self.group_name = None  # without a group, a lone rank receives what it sends
        if dist.is_initialized() and (group is not None or len(self.send_counts) > 1):
            self.group_name = internals.group_name(group)
        ranks = dist.get_world_size(group) if self.group_name else 1
        if not len(self.send_counts) == len(self.receive_counts) == ranks:
            raise ValueError(
                f"the group has {ranks} ranks, and there are {len(self.send_counts)} send_counts "
                f"and {len(self.receive_counts)} receive_counts"
            )

    def _swap(self, rows: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        if self.group_name is None:
            return rows
        return internals.all_to_all(rows.contiguous(), incoming, outgoing, self.group_name)

    def start(self, x: Tensor, dim: int = 0) -> Tensor:
        """Begin to send this rank's rows. Only `wait` may read the result."""
        rows = x.movedim(dim, 0)[self.sent]
        return self._swap(rows, self.send_counts, self.receive_counts)

    def wait(self, pending: Tensor, dim: int = 0) -> Tensor:
        """The rows that were received, by rank."""
        rows = pending if self.group_name is None else internals.wait(pending)
        return rows.movedim(0, dim)

    def forward(self, x: Tensor, dim: int = 0) -> Tensor:
        """The rows of `x`, and then those of the halo."""
        return torch.cat([x, self.wait(self.start(x, dim), dim)], dim)

    def add_back(self, x: Tensor, dim: int = 0) -> Tensor:
        """The transpose of `forward`: the owned rows, plus what other ranks hold for them."""
        own, held = x.split([x.shape[dim] - self.received, self.received], dim)
        pending = self._swap(held.movedim(dim, 0), self.receive_counts, self.send_counts)
        return own.index_add(dim, self.sent, self.wait(pending, dim))
