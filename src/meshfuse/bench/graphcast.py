"""GraphCast with random weights on random weather: steps, training, and the whole command."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from meshfuse.bench.cases import WHOLE_MACHINE, Case
from meshfuse.bench.comparing import beside_stock
from meshfuse.bench.job import Job
from meshfuse.bench.results import Result, gibibytes, skipped
from meshfuse.bench.simulation import simulated
from meshfuse.bench.weather import Weather, globe
from meshfuse.diagnostics.measure import (
    extra_bytes,
    is_accurate,
    median_milliseconds,
    relative_errors,
    wall_seconds,
)
from meshfuse.distributed import World
from meshfuse.graphcast import (
    Architecture,
    Checkpoint,
    Domain,
    GraphCast,
    Grid,
    Schedule,
    Statistics,
    Task,
)
from meshfuse.graphcast.forecast import Forecast
from meshfuse.graphcast.layout import Layout
from meshfuse.graphcast.memory import GIB, total_memory
from meshfuse.graphcast.running import Runtime
from meshfuse.graphcast.variables import SOLAR, STATIC, SURFACE, Frame
from meshfuse.graphcast.writing.formats import to_disk
from meshfuse.graphcast.writing.selection import Selection

START = np.datetime64("2022-01-01T06", "s")
DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Setup:
    resolution: float
    architecture: Architecture
    task: Task
    small_memory: float  # GiB, for a forecast in chunks
    training: Schedule
    long_rollout: int = 12
    forecast_steps: int = 40
    starts: int = 5

    @functools.cached_property
    def domain(self) -> Domain:
        grid, generator = Grid.regular(self.resolution), torch.Generator().manual_seed(0)
        return Domain(
            grid, {n: torch.randn(1, 1, *grid.shape, generator=generator) for n in STATIC}
        )

    @functools.cached_property
    def statistics(self) -> Statistics:
        def constant(value: float, of_sun: float) -> xr.Dataset:
            return xr.Dataset(dict.fromkeys(self.task.variables, value) | {SOLAR: of_sun})

        return Statistics(constant(0.0, 1e6), constant(1.0, 1.5e6), constant(0.25, 2e6))

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        torch.manual_seed(0)
        blank = Checkpoint(self.architecture, self.task)
        return GraphCast(blank, self.statistics, self.domain).checkpoint()

    def model(self, runtime: Runtime, training_steps: int = 0) -> GraphCast:
        parts = self.checkpoint, self.statistics, self.domain
        return runtime.build(*parts, training_steps=training_steps)

    def frames(self, count: int, device: torch.device, seed: int = 0) -> list[Frame]:
        generator, levels = (
            torch.Generator(device).manual_seed(seed),
            Layout(self.task, self.domain).levels,
        )
        shapes = {name: (1, levels[name], *self.domain.grid.shape) for name in self.task.targets}
        return [
            {
                n: torch.randn(shape, device=device, generator=generator)
                for n, shape in shapes.items()
            }
            for _ in range(count)
        ]


PUBLISHED = Setup(
    0.25,
    Architecture(radius=0.5999912857713345),
    Task(),
    8,
    Schedule(chunks=8, recompute="grid", recompute_layers=5),
)

# A model's results for fixed inputs, on the CPU.
Probe = Callable[[GraphCast], list[Tensor]]


def _judged(
    job: Job, setup: Setup, model: GraphCast, probe: Probe, steps: int, step: Any, peak: int
) -> Result:
    """Time `step`, and judge `model` as `compare` does but against float32, which fits."""
    runtime = Runtime(DTYPE, total_memory(Runtime().device) / GIB / 2, compile=False)
    [milliseconds] = median_milliseconds([step], runtime.device)
    job.profile({"ours": step}, runtime.device)
    ours, again = probe(model), probe(model)
    torch.use_deterministic_algorithms(False)  # as eager users run it
    exact = probe(setup.model(replace(runtime, dtype=torch.float32), steps))
    errors = [relative_errors(r, exact) for r in (probe(setup.model(runtime, steps)), ours)]
    epsilon, same_bits = torch.finfo(DTYPE).eps, all(map(torch.equal, ours, again))
    within = is_accurate(errors[0], errors[1], epsilon)
    chunks = model.network.schedule.chunks
    cells = {"ms": f"{milliseconds:.1f}", "GiB": gibibytes(peak), "chunks": str(chunks)}
    cells |= {"eager error": f"{max(errors[0]):.1e}", "ours error": f"{max(errors[1]):.1e}"}
    cells["same bits"] = "yes" if same_bits else "NO"
    figures = {"milliseconds": milliseconds, "peak_bytes": peak, "chunks": chunks}
    figures |= {"eager_error": max(errors[0]), "error": max(errors[1]), "same_bits": same_bits}
    return Result(cells, figures, within and same_bits)


def _peak(model: GraphCast, work: Callable[[], Any], device: torch.device) -> int:
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return held + extra_bytes(work, device)


def one_step(setup: Setup, max_memory: float | None, job: Job) -> Result:
    runtime = Runtime(DTYPE, max_memory)
    model = setup.model(runtime)

    def rollout(model: GraphCast, steps: int) -> Iterator[Frame]:
        return model.rollout(setup.frames(setup.task.history, runtime.device), START, steps)

    def increments(model: GraphCast) -> list[Tensor]:
        [prediction] = rollout(model, 1)
        latest = setup.frames(setup.task.history, runtime.device)[-1]
        return [(prediction[name] - latest[name]).cpu() for name in prediction]

    with torch.no_grad():
        with runtime.settings():  # whose limit on memory the references could not keep
            increments(model)
            peak = _peak(model, lambda: sum(1 for _ in rollout(model, 4)), runtime.device)
        with Runtime().settings():
            endless = rollout(model, sys.maxsize)
            return _judged(job, setup, model, increments, 0, endless.__next__, peak)


def _sample(setup: Setup, steps: int, device: torch.device) -> tuple[Any, ...]:
    return setup.frames(setup.task.history, device), START, setup.frames(steps, device, seed=1)


def _training(setup: Setup, world: World) -> tuple[GraphCast, Probe, Callable[[], Any], int]:
    """The model, its gradients or another's, a step to time, and the peak memory."""
    runtime = Runtime(DTYPE, schedule=setup.training, world=world)
    model = setup.model(runtime, training_steps=1)
    criterion = runtime.compiled(model.criterion())

    def sample() -> tuple[Any, ...]:
        history, time, truth = _sample(setup, 1, runtime.device)
        return [*map(model.own_rows, history)], time, [*map(model.own_rows, truth)]

    def step(model: GraphCast, sample: tuple[Any, ...], criterion: Any) -> list[Tensor]:
        loss = model.loss(*sample, criterion)  # type: ignore[call-arg]
        return list(torch.autograd.grad(loss, list(model.parameters())))

    def gradients(other: GraphCast) -> list[Tensor]:
        return [g.cpu() for g in step(other, sample(), criterion if other is model else None)]

    gradients(model)
    peak = _peak(model, lambda: gradients(model), runtime.device)
    return model, gradients, functools.partial(step, model, sample(), criterion), peak


def forward_and_backward(setup: Setup, job: Job) -> Result:
    with Runtime().settings():
        model, gradients, step, peak = _training(setup, World())
        return _judged(job, setup, model, gradients, 1, step, peak)


def one_of_four(setup: Setup, job: Job) -> Result:
    """A rank at the equator, whose halo is the largest. What it receives is not real."""
    with Runtime().settings(), simulated(1, 4) as world:
        _, _, step, peak = _training(setup, world)
        [milliseconds] = median_milliseconds([step], world.device)
        job.profile({"ours": step}, world.device)
    cells = {"ms": f"{milliseconds:.1f}", "GiB": gibibytes(peak)}
    figures = {"milliseconds": milliseconds, "peak_bytes": peak}
    return Result(cells, figures, None)


def fine_tuning(setup: Setup, job: Job) -> Result:
    runtime, steps = Runtime(DTYPE), setup.long_rollout
    model = setup.model(runtime, training_steps=steps)
    criterion = runtime.compiled(model.criterion())
    optimiser = torch.optim.AdamW(model.parameters(), 3e-7)

    def step() -> None:
        history, time, truth = _sample(setup, steps, runtime.device)
        model.loss(history, time, truth, criterion).backward()
        optimiser.step()
        optimiser.zero_grad()

    with runtime.settings():
        peak = _peak(model, step, runtime.device)
        seconds = wall_seconds(step, runtime.device)
        job.profile({"ours": step}, runtime.device)
    cells = {"s": f"{seconds:.2f}", "GiB": gibibytes(peak)}
    is_finite = all(parameter.isfinite().all() for parameter in model.parameters())
    figures = {"seconds": seconds, "peak_bytes": peak}
    return Result(cells, figures, None if is_finite else False)


def _write_inputs(setup: Setup, starts: Mapping[Path, np.datetime64]) -> None:
    """A file for each start. All hold the same weather, which takes seconds to draw."""
    history, grid = setup.frames(setup.task.history, torch.device("cpu")), setup.domain.grid
    fields = {name: torch.cat([frame[name] for frame in history]) for name in history[0]}
    dataset = xr.Dataset(
        {name: (("lat", "lon"), f[0, 0]) for name, f in setup.domain.statics.items()}
    )
    for name, values in fields.items():
        array = xr.DataArray(values, dims=("time", "level", "lat", "lon"))
        dataset[name] = array if name in setup.domain.upper_air else array.squeeze("level")
    dataset = dataset.assign_coords(level=list(setup.task.levels), lat=grid.lat, lon=grid.lon)
    for path, start in starts.items():
        times = start + np.arange(1 - len(history), 1) * setup.task.step
        dataset.assign_coords(time=times).to_netcdf(path)


def whole_command(setup: Setup, _job: Job) -> Result:
    """With PyTorch's compile caches as they are: warm, after `one_step`."""
    levels, (rows, columns) = Layout(setup.task, setup.domain).levels, setup.domain.grid.shape
    fields = setup.forecast_steps * sum(levels[name] for name in setup.task.targets)
    size = 4 * fields * rows * columns  # in float32
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 1.1 * size:
            return skipped(f"TMPDIR lacks {gibibytes(size)} GiB")
        setup.checkpoint.save(Path(folder, "c.npz"))
        setup.statistics.save(folder)
        _write_inputs(setup, {Path(folder, "in.nc"): START})
        files = {"checkpoint": "c.npz", "stats": "", "input": "in.nc", "output": "out.nc"}
        command = [sys.executable, "-m", "meshfuse", "graphcast", "forecast", "--dtype=bfloat16"]
        command += [f"--{flag}={os.path.join(folder, file)}" for flag, file in files.items()]
        command.append(f"--steps={setup.forecast_steps}")
        run = functools.partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        seconds = wall_seconds(run, torch.device("cpu"))
    cells = {"s": f"{seconds:.1f}", "GiB written": gibibytes(size)}
    return Result(cells, {"seconds": seconds, "bytes_written": size}, None)


def further_forecasts(setup: Setup, _job: Job) -> Result:
    """What each start after the first adds to a run, which reads and writes netCDF in TMPDIR.

    No two starts share a frame. The input has just been written, so it may be in the page cache.
    """
    task, steps, points = setup.task, setup.forecast_steps, np.prod(setup.domain.grid.shape)
    starts = START + np.arange(setup.starts) * task.history * task.step
    five = Selection([*SURFACE[:4], "geopotential"], [500])
    written = int(4 * 5 * steps * points)  # for each start, in float32
    read = int(4 * task.history * Layout(task, setup.domain).outputs * points)
    with tempfile.TemporaryDirectory() as name:
        if shutil.disk_usage(name).free < 1.1 * (size := setup.starts * (read + written)):
            return skipped(f"TMPDIR lacks {gibibytes(size)} GiB")
        folder = Path(name)
        setup.checkpoint.save(folder / "c.npz")
        setup.statistics.save(folder)
        inputs = [folder / f"in{place}.nc" for place in range(setup.starts)]
        _write_inputs(setup, dict(zip(inputs, starts, strict=True)))
        to_disk(inputs)  # or the output would wait for the disk behind them
        files = (folder / "c.npz", folder, inputs, steps, folder / "out.nc")
        forecast = Forecast(*files, Runtime(DTYPE), starts=list(starts), selection=five)
        moments: list[float] = []
        forecast.run(lambda: moments.append(perf_counter()))
        ends = [*moments[steps - 1 : -1 : steps], perf_counter()]
        forecast.data.close()
    each = np.diff(ends)
    # The last forecast reads nothing ahead, but waits for the disk. It counts only if it is slow.
    seconds = float(max(each.mean(), each[:-1].mean()))
    cells = {"s": f"{seconds:.2f}", "GiB read": gibibytes(read), "GiB written": gibibytes(written)}
    figures = {"seconds": seconds, "bytes_read": read, "bytes_written": written}
    return Result(cells, figures, None)


def plain_network(setup: Setup, job: Job) -> Result:
    torch.manual_seed(0)
    model, layout, device = setup.architecture, Layout(setup.task, setup.domain), Runtime().device
    grid_nodes, mesh_nodes, graphs = globe(model.mesh_level, setup.resolution)
    inputs = layout.inputs + 3
    network = Weather(mesh_nodes, graphs, inputs, layout.outputs, model.width, model.depth)
    x = torch.randn(grid_nodes, inputs, device=device, dtype=DTYPE)
    with torch.no_grad():
        return beside_stock(job, network.to(device, DTYPE), (x,))


def cases(setup: Setup = PUBLISHED) -> list[Case]:
    """Each case, or its reference, takes most of a GPU's memory, so it runs alone."""
    measures: dict[str, Callable[[Job], Result]] = {
        "one step": functools.partial(one_step, setup, None),
        f"one step within {setup.small_memory:g} GiB": functools.partial(
            one_step, setup, setup.small_memory
        ),
        "forward and backward": functools.partial(forward_and_backward, setup),
        "the same, on one simulated rank of four": functools.partial(one_of_four, setup),
        f"AdamW on a {setup.long_rollout}-step loss": functools.partial(fine_tuning, setup),
        f"the command, {setup.forecast_steps} steps": functools.partial(whole_command, setup),
        "further forecasts of five fields": functools.partial(further_forecasts, setup),
        "a plain network, inference": functools.partial(plain_network, setup),
    }
    return [Case(name, measure, slots=WHOLE_MACHINE) for name, measure in measures.items()]
