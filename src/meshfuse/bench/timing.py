"""Timing kernels without the host, and the rates that bound them."""

from collections.abc import Sequence

import torch

from meshfuse.diagnostics.measure import Step, median_milliseconds

_IN_A_GRAPH_BELOW = 1.0  # ms
_STEPS_A_GRAPH = 10  # so that starting the graph counts for little


def _captured(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_STEPS_A_GRAPH):
            step()
    return graph.replay


def device_milliseconds(steps: Sequence[Step], device: torch.device) -> list[float]:
    """Median times. On a GPU, if any step is short, all are timed inside CUDA graphs."""
    for step in steps:
        step()
    times = median_milliseconds(steps, device, seconds=0.01)
    if device.type != "cuda" or min(times) >= _IN_A_GRAPH_BELOW:
        return times
    replays = median_milliseconds([*map(_captured, steps)], device, seconds=0.01)
    return [time / _STEPS_A_GRAPH for time in replays]


def copy_bandwidth(device: torch.device, size: int = 1 << 30) -> float:
    """Bytes read and written a second, in a copy that no cache holds."""
    source, target = torch.rand(2, size // 4, device=device)
    [milliseconds] = median_milliseconds([lambda: target.copy_(source)], device, seconds=0.02)
    return 2e3 * size / milliseconds
