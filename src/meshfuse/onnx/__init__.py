"""ONNX models as PyTorch modules, which the backend compiles like any other."""

from meshfuse.extras import require_extra

require_extra("onnx", "onnx")

from meshfuse.onnx.errors import InputError, ModelError  # noqa: E402
from meshfuse.onnx.model import load  # noqa: E402

__all__ = ["InputError", "ModelError", "load"]
