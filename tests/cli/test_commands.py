import numpy as np
import pytest
import torch
from support import Traced, run_python
from typer.testing import CliRunner

from meshfuse.bench import demo
from meshfuse.bench.icosahedron import multimesh
from meshfuse.cli.app import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "400"})


def test_doctor(plain_cpu):
    result = run("doctor")
    assert result.exit_code == 0, result.output
    assert all(word in result.output for word in (torch.__version__, "Triton", "GPU", "Ready"))


def test_doctor_says_that_the_compiler_is_missing():
    finished = run_python("-m", "meshfuse", "doctor", CXX="no-such-compiler")
    assert finished.returncode == 1
    assert "No C++ compiler" in finished.stderr


def test_doctor_says_that_triton_is_missing(monkeypatch):
    monkeypatch.setattr("meshfuse.bench.machine.triton_installed", lambda: False)
    assert "Triton is " in run("doctor").output


def test_the_demo_trains(plain_cpu, monkeypatch):
    """With no code to build. `test_release.py` runs it as it is."""

    def compile_quickly(function, backend="inductor", options=None, **rest):
        quick = {"meshfuse": Traced({}), "inductor": "aot_eager"}
        return real(function, backend=quick.get(backend, backend), **rest)

    real = torch.compile
    monkeypatch.setattr(torch, "compile", compile_quickly)
    small = demo.Demo.build(3, 64, 1, "cpu", torch.float32)
    monkeypatch.setattr(demo.Demo, "sized_to_device", lambda: small)
    result = run("demo")
    assert result.exit_code == 0, result.output
    assert all(word in result.output for word in ("split_linear", "torch.compile", "Peak memory"))
    losses = [float(line.split()[-1]) for line in result.output.splitlines() if " loss " in line]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("level", [0, 3])
def test_the_multimesh(level):
    vertices, senders, receivers = multimesh(level)
    edges = set(zip(senders, receivers, strict=True))
    assert len(vertices) == 10 * 4**level + 2
    assert len(edges) == len(senders) == 20 * (4 ** (level + 1) - 1)
    assert edges == {(b, a) for a, b in edges}
    assert (np.diff(receivers) >= 0).all()
    np.testing.assert_allclose(np.linalg.norm(vertices, axis=1), 1)
