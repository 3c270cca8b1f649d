"""What a stranger installs works away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python, slow

from meshfuse import extras

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "graphcast" / "golden"


@pytest.mark.parametrize(
    ("installed", "line"),
    [(["meshfuse"], "'meshfuse[dg]'"), ([], "'.[dg]' in meshfuse's checkout")],
)
def test_a_missing_extra_names_its_line(installed, line, monkeypatch):
    monkeypatch.setattr(extras.metadata, "distributions", lambda name: installed)
    with pytest.raises(ImportError) as caught:
        extras.require_extra("dg", "torch", "absent")
    assert str(caught.value) == f"this needs absent: pip install {line}"


@slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_a_forecast(source, tmp_path, monkeypatch):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-deps"], check=True)

    monkeypatch.chdir(tmp_path)
    if source == "wheel":
        pip("wheel", ROOT)
    pip("install", "--target=site", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert str(tmp_path) in run_python("-c", "import meshfuse; print(meshfuse)").stdout
    assert (tmp_path / "site/meshfuse/graphcast/geometry/ties.json").exists()
    files = f"--checkpoint={GOLDEN}/checkpoint.npz", f"--input={GOLDEN}/input.nc"
    forecast = "graphcast", "forecast", *files, f"--stats={GOLDEN}", "--steps=2", "--output=out.nc"
    for command in (["demo"], forecast):
        finished = run_python("site/bin/meshfuse", *command)
        assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "out.nc").exists()
