"""Launching kernels. `limits` and `replay` can be imported without Triton."""
