"""What the kernels can take. Importable without Triton."""

import functools
import importlib.util
import os
from typing import Any

import torch

CHUNK_ROWS = 64
# Rows and segments are numbered in 32 bits, with room for a plan's partials. Offsets are 64-bit.
MAX_ROWS = 2_000_000_000
# CUDA takes this many programs along a grid's first side, but only 65,535 along the others.
MAX_PROGRAMS = (1 << 31) - 1
MAX_NORM_WIDTH = 1 << 30  # columns are numbered in 32 bits too
# A norm that also sums segments keeps rows, parameters and totals in registers.
MAX_SUMMED_WIDTH = 2048
MAX_MESSAGE_WIDTH = 4096  # a row program holds whole rows in registers
# Each operand of a fused matmul is a pipelined loop of its own.
MAX_MATMUL_INPUTS = 4
MASK_TILE = 64  # queries that share a list of keys: one tensor-core tile, and the bits of an int64
MAX_HEAD_SIZE = 128  # attention's backward holds two tiles of gradients in registers
GLUON_RELEASES = ("3.6.", "3.7.")  # of Triton, which renames parts of Gluon in each


class Assumed:
    """Set while `explain` traces `meta` tensors. An attribute, so that Dynamo can read it."""

    h100 = False


def partial_count(rows: int) -> int:
    """How many work items a plan sets aside for the partials of long segments."""
    return 2 * ((rows + CHUNK_ROWS - 1) // CHUNK_ROWS)


def fits_float32_attention(device: torch.device, head_size: int) -> bool:
    """Backward splits its float32 tiles in three. For wide heads, those take 112 KiB."""
    if head_size <= 64 or device.type != "cuda":
        return True
    card: Any = torch.cuda.get_device_properties(device)
    return bool(card.shared_memory_per_block_optin >= 112 << 10)


def is_hopper_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def runs_hopper_kernels(device: torch.device) -> bool:
    """The interpreter does too. `elements` needs Hopper's float64 tensor cores and its 227 KiB of
    shared memory, and `dense_layers` tensor cores that take an operand from there."""
    return device.type != "cuda" or is_hopper_gpu(device)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and not Assumed.h100


@functools.cache
def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def has_known_gluon() -> bool:
    import triton

    return bool(triton.__version__.startswith(GLUON_RELEASES))


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such tensors, or None if they can."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"there are no kernels for {dtype}"
    if device.type == "meta" and Assumed.h100:
        return None
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"there are no kernels for the {device.type} device"
    if not triton_installed():
        return "Triton is not installed"
    if interpreting():
        return (
            "Triton's interpreter cannot compute in bfloat16" if dtype == torch.bfloat16 else None
        )
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return None
