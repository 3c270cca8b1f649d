"""Mends for PyTorch's own faults, one fault a file. Each file opens with a program that shows it.

`tests/workarounds/test_stock_faults.py` checks that stock `torch.compile` still has each fault, so
that we learn when a file can go. None can be disabled: that would bring a wrong result back.
"""
