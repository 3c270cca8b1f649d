"""How far a model's rollouts are from held-out data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from meshfuse.distributed.world import World
from meshfuse.graphcast.loss import area_shares
from meshfuse.graphcast.model import GraphCast
from meshfuse.graphcast.training.samples import Batch


@torch.no_grad()
def validate(
    model: GraphCast, criterion: nn.Module, batches: Iterable[Batch], count: int, world: World
) -> dict[str, Any]:
    """The mean loss, and the area-weighted RMSE in physical units at the rollout's last step.

    `batches` are this rank's, of `count` in the whole `world`.
    """
    levels, device = model.layout.levels, next(model.parameters()).device
    areas = {n: area_shares(model.domain, n, model.rows).to(device) for n in model.layout.targets}
    loss = torch.zeros((), dtype=torch.float64)
    squares = {name: loss.new_zeros(levels[name]) for name in model.layout.targets}
    for history, time, truth in batches:
        predictions = model.rollout(history, time, len(truth), truth)
        for prediction, frame in zip(predictions, truth, strict=True):
            term = criterion(prediction, {name: frame[name] for name in prediction})[0]
            loss += term.cpu() / len(truth)
        for name, values in prediction.items():
            errors = (values - frame[name]).square().mean(0).masked_fill(areas[name] == 0, 0)
            squares[name] += (errors * areas[name]).mean((1, 2)).cpu()
    rmse: dict[str, float] = {}
    for name, total in squares.items():
        has_levels = name in model.domain.upper_air
        labels = [f"{name}@{level}" for level in model.task.levels] if has_levels else [name]
        rmse |= dict(zip(labels, (world.sum(total) / count).sqrt().tolist(), strict=True))
    return {"validation_loss": world.sum(loss).item() / count, "rmse": rmse}
