import pytest
import torch


@pytest.fixture
def no_code_to_build(monkeypatch):
    compile_with = torch.compile

    def quickly(function, backend, options=None, **settings):
        backend = "aot_eager" if isinstance(backend, str) else backend
        return compile_with(function, backend=backend, **settings)

    monkeypatch.setattr(torch, "compile", quickly)
