"""How far a model's rollouts are from held-out data."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from meshfuse.graphcast.model import GraphCast
from meshfuse.graphcast.training.samples import Batch


@torch.no_grad()
def validate(model: GraphCast, criterion: nn.Module, batches: Iterable[Batch]) -> dict[str, Any]:
    """The mean loss, and the area-weighted RMSE in physical units at the rollout's last step."""
    area = torch.tensor(model.domain.grid.area_weights())
    losses: list[Tensor] = []
    squares: dict[str, list[Tensor]] = defaultdict(list)
    for history, time, truth in batches:
        predictions = model.rollout(history, time, len(truth), truth)
        for prediction, frame in zip(predictions, truth, strict=True):
            losses.append(criterion(prediction, {name: frame[name] for name in prediction})[0])
        for name, values in prediction.items():
            by_row = (values - frame[name]).square().mean((0, 3)).cpu()  # [levels, lat]
            squares[name].append((by_row * area).mean(1))
    rmse: dict[str, float] = {}
    for name, samples in squares.items():
        has_levels = name in model.domain.upper_air
        labels = [f"{name}@{level}" for level in model.task.levels] if has_levels else [name]
        rmse |= dict(zip(labels, torch.stack(samples).mean(0).sqrt().tolist(), strict=True))
    return {"validation_loss": torch.stack(losses).mean().item(), "rmse": rmse}
