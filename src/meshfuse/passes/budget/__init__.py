"""What backward computes again under PyTorch's `activation_memory_budget`.

PyTorch's own choice counts only the bytes that are saved. It may have backward compute every layer
again before it can start, and the peak is then higher than with no budget. Ours follows the memory
through the whole step (`timeline`), and gives up saved tensors only where the peak does not rise.
"""
