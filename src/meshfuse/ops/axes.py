"""A contraction's axes as one batch of matmuls, and what each way to compute it costs.

Everything here is arithmetic on sizes and strides. A cost is the bytes that memory would move in
the same time.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from meshfuse import internals
from meshfuse.kernels.runtime.limits import MAX_PROGRAMS

# Multiply-adds in the time of one byte, for elements of 2 and of 4 bytes. Measured on an H100.
_CUBLAS_RATE = {2: 115, 4: 8}
_TF32_RATE = 50
_KERNEL_RATE = {2: 85, 4: 2.5}
_PROGRAMS_TO_FILL = 128
_MIN_PART = 512  # of the depth, so that a partial sum is small beside what it is made from
_UNALIGNED = 3  # times as slow, for either
_SCATTERED = 8  # times the bytes, where the kernel reads or writes no two neighbours


class Layout(NamedTuple):
    """A tensor whose axes are named by letters. One of length one may have a letter of its own."""

    letters: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(letters: str, order: str, sizes: Mapping[str, int]) -> "Layout":
        """`order` has the letters from the outermost in memory to the innermost."""
        inner = (order[order.index(letter) + 1 :] for letter in letters)
        strides = tuple(math.prod(sizes.get(letter, 1) for letter in rest) for rest in inner)
        return Layout(letters, tuple(sizes.get(letter, 1) for letter in letters), strides)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.letters, self.shape, strict=True))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def stride(self, letter: str) -> int:
        return self.strides[self.letters.index(letter)] if letter in self.letters else 0

    @property
    def order(self) -> str:
        """The letters from the outermost in memory to the innermost."""
        return "".join(self.letters[at] for at in axes_in_memory(self.shape, self.strides))


def axes_in_memory(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """From the outermost to the innermost. An expanded axis counts as outermost.

    An axis of length one comes after another of its stride, so that a dense tensor in this order
    has the same strides.
    """
    return sorted(range(len(shape)), key=lambda at: (-(strides[at] or math.inf), shape[at] == 1))


def memory_order(tensor: Tensor) -> list[int]:
    """Its `axes_in_memory`, at the present values of any symbolic sizes."""
    return axes_in_memory(*map(internals.size_hints, (tensor.shape, tensor.stride())))


class Axis(NamedTuple):
    """Its length, and its strides in the two operands and the result."""

    size: int = 1
    a: int = 0
    b: int = 0
    out: int = 0


def _merged(axes: list[Axis]) -> list[Axis]:
    """The axes from the innermost outwards, merged wherever one stride can walk several."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.out, axis.a, axis.b)):
        if merged and axis[1:] == tuple(merged[-1].size * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def _take_best(axes: list[Axis]) -> Axis:
    """Choose the axis to tile: the one whose elements are adjacent, unless it is short."""
    best = max(axes, key=lambda axis: (axis.size >= 16 and 1 in axis[1:], axis.size), default=None)
    return Axis() if best is None else axes.pop(axes.index(best))


class Arrangement(NamedTuple):
    rows: Axis
    columns: Axis
    depth: Axis
    summed: tuple[Axis, ...]  # besides the depth
    batch: tuple[Axis, ...]

    def matrices(self) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """The shape and strides of a matrix of each operand and of the result."""
        pairs = (self.rows, self.depth), (self.depth, self.columns), (self.rows, self.columns)
        matrices = []
        for which, (down, across) in enumerate(pairs, 1):
            high, wide, steps = down.size, across.size, [down[which], across[which]]
            if high == 1:
                steps[0] = wide if steps[1] == 1 or wide == 1 else 1
            if wide == 1:
                steps[1] = high if steps[0] == 1 else 1
            matrices.append(((high, wide), (steps[0], steps[1])))
        return matrices

    @property
    def fits_cublas(self) -> bool:
        """Whether cuBLAS can walk it: one batch stride, and dense rows or columns."""
        return (
            not self.summed
            and len(self.batch) <= 1
            and all(
                (across == 1 and down >= wide) or (down == 1 and across >= high)
                for (high, wide), (down, across) in self.matrices()
            )
        )

    def _members(self) -> int:
        return math.prod(axis.size for axis in (*self.batch, *self.summed))

    def _is_aligned(self, element_size: int) -> bool:
        return element_size == 4 or all(max(steps) % 8 == 0 for _, steps in self.matrices())

    def _bytes(self, element_size: int) -> list[int]:
        outer = (*self.batch, *self.summed)
        return [
            element_size * math.prod(shape) * math.prod(axis.size for axis in outer if axis[which])
            for which, (shape, _) in enumerate(self.matrices(), 1)
        ]

    def bare_cost(self, element_size: int, tf32: bool) -> float:
        """The cost of cuBLAS, if the matrices were dense and aligned."""
        rate = _TF32_RATE if tf32 and element_size == 4 else _CUBLAS_RATE[element_size]
        work = self._members() * self.rows.size * self.columns.size * self.depth.size
        return max(sum(self._bytes(element_size)), work / rate)

    def cublas_cost(self, element_size: int, tf32: bool) -> float:
        if not self.fits_cublas:
            return math.inf
        slowdown = 1 if self._is_aligned(element_size) else _UNALIGNED
        return slowdown * self.bare_cost(element_size, tf32)

    def copying_cost(self, element_size: int, tf32: bool) -> float:
        """The cost of cuBLAS, with a copy of each operand and of the result."""
        return self.bare_cost(element_size, tf32) + 2 * sum(self._bytes(element_size))

    def _programs(self) -> int:
        tiles = (-(-axis.size // 128) for axis in (self.rows, self.columns))
        return math.prod([*tiles, *(axis.size for axis in self.batch)])

    @property
    def part(self) -> int:
        """How much of the depth one program of our kernel sums.

        A few small results over a great depth, such as a sum over a mesh's nodes for each head,
        would leave most of the GPU idle. Their depth is cut into parts, which are added afterwards.
        """
        if self._programs() >= _PROGRAMS_TO_FILL or self.depth.size < 2 * _MIN_PART:
            return self.depth.size
        parts = -(-4 * _PROGRAMS_TO_FILL // self._programs())  # several for each multiprocessor
        return max(self.depth.size // parts // _MIN_PART, 1) * _MIN_PART

    def kernel_cost(self, element_size: int) -> float:
        sides = self.rows.size, self.columns.size, self.depth.size
        parts = self.depth.size // self.part
        programs = self._programs() * parts
        if programs > MAX_PROGRAMS:
            return math.inf
        work = self._members() * math.prod(-(-side // 16) * 16 for side in sides)
        moved = sum(
            size * (1 if 1 in steps else _SCATTERED)
            for size, (_, steps) in zip(self._bytes(element_size), self.matrices(), strict=True)
        )
        if parts > 1:  # the partial sums are written and read in float32
            moved += 8 * parts * self._bytes(element_size)[2] // element_size
        slowdown = max(1, _PROGRAMS_TO_FILL / programs)
        slowdown *= 1 if self._is_aligned(element_size) else _UNALIGNED
        return slowdown * max(moved, work / _KERNEL_RATE[element_size])


@functools.lru_cache(1024)
def arrange(a: Layout, b: Layout, out: Layout) -> Arrangement:
    """None of the three may be empty."""
    rows: list[Axis] = []
    columns: list[Axis] = []
    summed: list[Axis] = []
    batch: list[Axis] = []
    for letter, size in (a.sizes | b.sizes | out.sizes).items():
        if size > 1:
            axis = Axis(size, a.stride(letter), b.stride(letter), out.stride(letter))
            kept = batch if axis.a and axis.b else columns if axis.b else rows
            (kept if axis.out else summed).append(axis)
    rows, columns, summed = _merged(rows), _merged(columns), _merged(summed)
    matrix = _take_best(rows), _take_best(columns), _take_best(summed)
    batch = sorted(_merged(batch + rows + columns), key=lambda axis: max(axis.a, axis.b))
    return Arrangement(*matrix, tuple(summed), tuple(batch))
