"""Several concatenations of many small tensors in one launch.

The kernel finds the pieces by a table of their addresses, so it is the same for any number of them.
A program mostly passes the same memory again, and the table is then on the device already.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshfuse import internals
from meshfuse.kernels.runtime.launch import launch
from meshfuse.kernels.runtime.replay import Replayed

BLOCK = 2048  # words of four bytes
MAX_TABLES = 16


@triton.jit
def join_kernel(
    addresses: tl.tensor, blocks: tl.tensor, results: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """A piece is rows of `width` words. In its result, they are `pitch` apart from `offset` on."""
    own = blocks + 7 * tl.program_id(0)
    piece, which, first, words = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    width, pitch, offset = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    result = results[0].to(tl.pointer_type(tl.int32))
    for k in tl.static_range(1, len(results)):
        result = tl.where(which == k, results[k].to(tl.pointer_type(tl.int32)), result)
    word = first + tl.arange(0, BLOCK)
    values = tl.load(tl.load(addresses + piece).to(tl.pointer_type(tl.int32)) + word, word < words)
    tl.store(result + offset + word // width * pitch + word % width, values, word < words)


class Joins:
    """Made from examples of each join's pieces, its axis and its result.

    The pieces are contiguous and of one device, their elements are whole words, and each result has
    fewer than 2^31 of those. All later pieces have the examples' shapes.
    """

    def __init__(self, joins: Sequence[tuple[Sequence[Tensor], int, Tensor]]) -> None:
        self._results = [(tuple(map(int, whole.shape)), whole.dtype) for *_, whole in joins]
        self._device, self._replayed = joins[0][2].device, Replayed(self._launch)
        self._blocks: list[tuple[int, ...]] = []
        self._on_device = functools.lru_cache(MAX_TABLES)(self._to_device)
        piece = 0
        for which, (pieces, axis, whole) in enumerate(joins):
            pitch, offset = _words(whole, axis), 0
            for each in pieces:
                words, width = _words(each, 0), _words(each, axis)
                rest = words, width, pitch, offset
                self._blocks += [(piece, which, first, *rest) for first in range(0, words, BLOCK)]
                piece, offset = piece + 1, offset + width

    def _to_device(self, addresses: tuple[int, ...] | None, _stream: int) -> Tensor:
        """Or the blocks. Each stream has its own copy, since that arrives in the stream's order."""
        dtype = torch.int64 if addresses else torch.int32
        table = torch.tensor(addresses or self._blocks, dtype=dtype, device="cpu")
        return table.to(self._device, non_blocking=True)

    def _launch(self, addresses: Tensor, blocks: Tensor) -> tuple[Tensor, ...]:
        results = tuple(blocks.new_empty(shape, dtype=dtype) for shape, dtype in self._results)
        launch(join_kernel, len(blocks), (addresses, blocks, results), (), (BLOCK,))
        return results

    def __call__(self, pieces: Sequence[Tensor]) -> Any:
        """None on another GPU than the current one, or in a CUDA graph, which outlives a table."""
        addresses = tuple(map(Tensor.data_ptr, pieces))
        if (device := self._device.index) is None:  # in Triton's interpreter
            return self._launch(self._on_device(addresses, 0), self._on_device(None, 0))
        if device != internals.current_gpu() or internals.is_capturing(pieces[0]):
            return None
        stream = internals.raw_stream(device)
        tables = self._on_device(addresses, stream), self._on_device(None, stream)
        return self._replayed(device, tables)


def _words(tensor: Tensor, axis: int) -> int:
    """In the axes from `axis` on."""
    return math.prod(map(int, tensor.shape[axis:])) * tensor.itemsize // 4
