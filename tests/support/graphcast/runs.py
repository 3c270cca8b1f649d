"""Settings for small training runs."""

import json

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


def train(folder, base, extra=None, **training):
    result = command("train", write_settings(folder, base, extra, **training))
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in (folder / "run/log.jsonl").read_text().splitlines()]
