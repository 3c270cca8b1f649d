"""Where the time of a step goes."""

import re
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from meshfuse.diagnostics.measure import Step, synchronize

STEPS = 3


class Kernel(NamedTuple):
    name: str
    launches: float  # in a step
    milliseconds: float  # of all those launches


def _readable(name: str) -> str:
    """Name Inductor's loops on a CPU. They are no operators, so their time falls to the graph."""
    return re.sub(r"## Call CompiledFxGraph (\w{1,8})\w* ##", r"Inductor's loops in graph \1", name)


def kernels_by_time(step: Step, device: torch.device) -> list[Kernel]:
    """The kernels of a step, slowest first. On a CPU they are PyTorch's operators."""
    on_gpu = device.type == "cuda"
    synchronize(device)
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        for _ in range(STEPS):
            step()
        synchronize(device)
    kernels = []
    for event in trace.key_averages():
        if on_gpu and event.device_type.name != "CUDA":  # the host's calls of the CUDA runtime
            continue
        microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        name = _readable(event.key)
        kernels.append(Kernel(name, event.count / STEPS, microseconds / STEPS / 1e3))
    return sorted(kernels, key=lambda kernel: -kernel.milliseconds)
