"""Mends for PyTorch's own faults, one fault a file.

Each has a test that stock `torch.compile` still has the fault, so that we learn when it can go.
"""
