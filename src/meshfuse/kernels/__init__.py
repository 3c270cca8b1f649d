"""Triton kernels and their launch code.

Callers allocate the outputs, which are dense, and pass 2-D inputs whose rows are dense. Widths and
strides are compile-time constants and row counts are not, so meshes of like size share kernels.
"""
