"""Kernels that follow an index: plans, sorting and segment sums."""
