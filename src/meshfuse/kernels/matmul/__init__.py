"""Matmuls with an epilogue. `epilogue` is the general kernel, and hands special cases on."""
