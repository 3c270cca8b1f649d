"""Draw the result of cylinder.toml without ParaView: python plot.py out cylinder.svg"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import meshio
import numpy as np

folder, picture = map(Path, sys.argv[1:])
frame = meshio.read(max(folder.glob("solution-*.vtu")))
history = np.genfromtxt(folder / "history.csv", delimiter=",", names=True)

figure, (flow, residual) = plt.subplots(1, 2, figsize=(9, 3.4), layout="tight")
x, y, _ = frame.points.T
contours = flow.tricontourf(x, y, frame.cells[0].data, frame.point_data["mach"], 24)
contours.set_rasterized(True)
figure.colorbar(contours, label="Mach number")
flow.set(xlim=(-1.6, 1.6), ylim=(-1.4, 1.4), aspect="equal")
residual.semilogy(history["step"], history["residual"])
residual.set(xlabel="Step", ylabel="Residual")
residual.locator_params("x", nbins=4)
figure.savefig(picture, dpi=150)
