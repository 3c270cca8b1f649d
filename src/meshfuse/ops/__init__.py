"""Operators. Those in `__all__` work without compiling; the rest are the compiler's own."""

from meshfuse.ops.functional.affine import affine
from meshfuse.ops.functional.norms import layer_norm, rms_norm
from meshfuse.ops.segments import segment_sum

__all__ = ["affine", "layer_norm", "rms_norm", "segment_sum"]
