"""Cold compile time: the first step of a case, in a new process whose caches are empty."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from meshfuse.bench.cases import CASES
from meshfuse.compiler.measure import wall_seconds


def in_a_new_process(module: str, *arguments: object) -> Any:
    """The JSON on the last line that `module` prints, when it is run with empty caches."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = {
            name: str(Path(folder, name))
            for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        command = [sys.executable, "-m", module, *map(str, arguments)]
        printed = subprocess.check_output(command, env=os.environ | caches, text=True)
    return json.loads(printed.splitlines()[-1])


def cold_seconds(suite: str, position: int, backend: str) -> float:
    return in_a_new_process(__name__, suite, position, backend)


def _first_step(suite: str, position: int, backend: str) -> float:
    case = CASES[suite][position]
    model, arguments = case.build()

    def step() -> None:
        with case.modes():
            outputs = model(*arguments)
        if case.training:
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    step()  # starting CUDA and cuBLAS is no part of compiling
    model.compile()  # nor is importing the compiler, which this does for both backends
    model.compile(backend=backend)
    return wall_seconds(step, torch.device(case.device))


if __name__ == "__main__":
    print(_first_step(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
