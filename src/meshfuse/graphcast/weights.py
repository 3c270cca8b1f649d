"""The backbone's parameters under DeepMind's names, with matrices as [inputs, outputs]."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from meshfuse.archives import Arrays
from meshfuse.graphcast.backbone import Backbone, Block
from meshfuse.graphcast.errors import InputError, listed

_BLOCKS = {
    "encoder.embed_grid": ("grid2mesh_gnn", "encoder_nodes_grid_nodes"),
    "encoder.embed_mesh": ("grid2mesh_gnn", "encoder_nodes_mesh_nodes"),
    "encoder.embed_edges": ("grid2mesh_gnn", "encoder_edges_grid2mesh"),
    "encoder.message": ("grid2mesh_gnn", "processor_edges_0_grid2mesh"),
    "encoder.update_mesh": ("grid2mesh_gnn", "processor_nodes_0_mesh_nodes"),
    "encoder.update_grid": ("grid2mesh_gnn", "processor_nodes_0_grid_nodes"),
    "processor.embed_edges": ("mesh_gnn", "encoder_edges_mesh"),
    "decoder.embed_edges": ("mesh2grid_gnn", "encoder_edges_mesh2grid"),
    "decoder.message": ("mesh2grid_gnn", "processor_edges_0_mesh2grid"),
    "decoder.update_grid": ("mesh2grid_gnn", "processor_nodes_0_grid_nodes"),
    "decoder.output": ("mesh2grid_gnn", "decoder_nodes_grid_nodes"),
}
# DeepMind's decoder also updates the mesh, which reaches no output. Its loader needs the weights.
_IDLE_BLOCK = ("mesh2grid_gnn", "processor_nodes_0_mesh_nodes")


def _of_block(block: Any, net: str, name: str) -> Iterator[tuple[str, nn.Parameter]]:
    stem = f"{net}/~_networks_builder/{name}"
    for depth, linear in enumerate(block.linears):
        yield f"{stem}_mlp/~/linear_{depth}:w", linear.weight
        yield f"{stem}_mlp/~/linear_{depth}:b", linear.bias
    for part in ("scale", "offset"):
        if (parameter := getattr(block, part)) is not None:
            yield f"{stem}_layer_norm:{part}", parameter


def named_parameters(backbone: Backbone) -> dict[str, nn.Parameter]:
    blocks = dict(_BLOCKS)
    for k in range(len(backbone.processor.steps)):
        blocks[f"processor.steps.{k}.message"] = ("mesh_gnn", f"processor_edges_{k}_mesh")
        blocks[f"processor.steps.{k}.update"] = ("mesh_gnn", f"processor_nodes_{k}_mesh_nodes")
    return {
        key: parameter
        for path, names in blocks.items()
        for key, parameter in _of_block(backbone.get_submodule(path), *names)
    }


def to_stored(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().t().float().cpu().numpy().copy()


def from_stored(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(array.T, np.float32, order="C"))


def import_weights(backbone: Backbone, weights: Mapping[str, NDArray[Any]]) -> Arrays:
    """Fill a backbone that is on the meta device. Returns the arrays that it does not read."""
    wanted = named_parameters(backbone)
    if missing := [key for key in wanted if key not in weights]:
        raise InputError(f"the checkpoint lacks {len(missing)} weights: {listed(missing, 2)}")
    for key, parameter in wanted.items():
        stored, expected = weights[key], tuple(reversed(parameter.shape))
        if stored.shape != expected:
            raise InputError(
                f"the checkpoint's {key} has shape {stored.shape}, but its configuration and the "
                f"data's variables and levels make that {expected}"
            )
        if stored.dtype.kind != "f" or not np.isfinite(stored).all():
            raise InputError(f"the checkpoint's {key} does not hold finite floating-point numbers")
    paths = {id(parameter): path for path, parameter in backbone.named_parameters()}
    state = {paths[id(parameter)]: from_stored(weights[key]) for key, parameter in wanted.items()}
    backbone.load_state_dict(state, assign=True)
    return {key: array for key, array in weights.items() if key not in wanted}


def export_weights(backbone: Backbone, unread: Mapping[str, NDArray[Any]]) -> Arrays:
    like_idle: Block = backbone.encoder.update_grid
    idle = {key: np.zeros_like(to_stored(p)) for key, p in _of_block(like_idle, *_IDLE_BLOCK)}
    return {**idle, **unread, **{k: to_stored(p) for k, p in named_parameters(backbone).items()}}
