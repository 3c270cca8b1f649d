"""GraphCast in plain PyTorch, with DeepMind's checkpoints. See docs/graphcast.md."""

from meshfuse.extras import require_extra

require_extra("graphcast", "scipy", "xarray")

from meshfuse.graphcast.backbone import Backbone, Edges, Graphs
from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.config import Architecture, Task
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.errors import InputError, InputWarning
from meshfuse.graphcast.geometry.graphs import build_graphs
from meshfuse.graphcast.geometry.grid import Grid
from meshfuse.graphcast.layout import Domain
from meshfuse.graphcast.model import GraphCast
from meshfuse.graphcast.schedule import Schedule, Scheduled
from meshfuse.graphcast.statistics import Statistics

__all__ = [
    "Architecture",
    "Backbone",
    "Checkpoint",
    "Data",
    "Domain",
    "Edges",
    "GraphCast",
    "Graphs",
    "Grid",
    "InputError",
    "InputWarning",
    "Schedule",
    "Scheduled",
    "Statistics",
    "Task",
    "build_graphs",
]
