"""What a stranger installs works away from the checkout."""

import subprocess
import sys

import pytest
from support import run_python, slow
from support.pages import ROOT

from meshfuse import extras
from meshfuse.bench import norm_plot

GOLDEN = ROOT / "tests" / "graphcast" / "golden"


@pytest.mark.parametrize(
    ("installed", "line"),
    [(["meshfuse"], "'meshfuse[dg]'"), ([], "'.[dg]' in meshfuse's checkout")],
)
def test_a_missing_extra_names_its_line(installed, line, monkeypatch):
    monkeypatch.setattr(extras.metadata, "distributions", lambda name: installed)
    with pytest.raises(ModuleNotFoundError) as caught:
        extras.require_extra("dg", "torch", "absent")
    assert str(caught.value) == f"this needs absent: pip install {line}"


def test_reading_netcdf_and_plotting_name_their_extra(monkeypatch, tmp_path):
    graphcast = pytest.importorskip("meshfuse.graphcast")
    task = graphcast.Checkpoint.load(GOLDEN / "checkpoint.npz").task
    for module in ("netCDF4", "matplotlib"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"needs netCDF4: pip install .*\[graphcast\]"):
        graphcast.Data(GOLDEN / "input.nc", task)
    with pytest.raises(ModuleNotFoundError, match="needs matplotlib: pip install"):
        norm_plot.draw([], tmp_path / "plot.svg")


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
    assert (tmp_path / "site/meshfuse/py.typed").exists()
    files = f"--checkpoint={GOLDEN}/checkpoint.npz", f"--input={GOLDEN}/input.nc"
    forecast = "graphcast", "forecast", *files, f"--stats={GOLDEN}", "--steps=2", "--output=out.nc"
    for command in (["demo"], forecast):
        finished = run_python("site/bin/meshfuse", *command)
        assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "out.nc").exists()
