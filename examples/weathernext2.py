"""One step of transformers' WeatherNext 2, eagerly and under meshfuse.

    pip install '.[bench,graphcast,transformers]'
    python examples/weathernext2.py

The weights are random. With a GPU the model has its published width, on a grid of 1°. Without one
it is tiny, and shows only that the results agree.
"""

import time

import torch

import meshfuse
from meshfuse.bench.weathernext2 import build

if torch.cuda.is_available():
    model, inputs = build(level=5, resolution=1, hops=16, device="cuda")
else:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "graph_config": {"hidden_size": 32}}
    model, inputs = build(1, 45, 1, "cpu", num_hidden_layers=1, num_attention_heads=2, **sizes)


@torch.no_grad()
def forecast(name: str) -> torch.Tensor:
    model(*inputs).prediction.cpu()  # compiles, and waits for the GPU
    start = time.perf_counter()
    prediction = model(*inputs).prediction.cpu()
    print(f"{name}: {1e3 * (time.perf_counter() - start):.0f} ms")
    return prediction


with torch.no_grad():
    print(meshfuse.explain(model, inputs))
eager = forecast("eager")
model.compile(backend="meshfuse")  # the changed line
compiled = forecast("meshfuse")
print(f"relative difference: {(compiled - eager).norm() / eager.norm():.1e}")
