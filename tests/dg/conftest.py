import pytest

for module in ("meshio", "modepy"):
    pytest.importorskip(module)
