"""Operators. Those in `__all__` work without compiling; the rest are the compiler's own."""

from meshfuse.ops.segments import segment_sum

__all__ = ["segment_sum"]
