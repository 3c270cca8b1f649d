"""Settings for small training runs."""

import json
import os
import signal

import torch

from meshfuse.graphcast.training import run
from support.graphcast.weather import GOLDEN, command

FINE_TUNING = {
    "checkpoint": str(GOLDEN / "checkpoint.npz"),
    "data.files": str(GOLDEN / "input.nc"),
    "data.statistics": str(GOLDEN),
}
FROM_SCRATCH = {
    "model.mesh_level": 1,
    "model.width": 8,
    "model.depth": 1,
    "task.levels": [500],
    "data.files": [str(GOLDEN / "inp*.nc")],
}


def write_settings(folder, base, extra=None, **training):
    training = {"steps": 4, "compile": False} | training
    keys = {"output": "run"} | base | {f"training.{k}": v for k, v in training.items()}
    folder.mkdir(exist_ok=True)
    lines = (f"{k} = {json.dumps(v)}\n" for k, v in (keys | (extra or {})).items() if v is not None)
    (folder / "run.toml").write_text("".join(lines))
    return folder / "run.toml"


def die_in_fifth_step(settings, threads):
    """For a child process. The bits of a sum depend on the number of threads."""
    torch.set_num_threads(threads)
    rate = run.learning_rate

    def rate_or_death(step, training):
        if step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return rate(step, training)

    run.learning_rate = rate_or_death
    command("train", settings)


def train(folder, base, extra=None, **training):
    result = command("train", write_settings(folder, base, extra, **training))
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in (folder / "run/log.jsonl").read_text().splitlines()]
