"""What lies across each face of a domain, and the piece of it that one rank holds.

A face's *slot* is its element's number times dim + 1, plus that of the vertex opposite it.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from meshfuse.arrays import Doubles, Integers


def twists(dim: int) -> Integers:
    """The orders in which the other side may list a face's vertices. The first is the same."""
    return np.array(list(itertools.permutations(range(dim))))


def slots_of(elements: Integers, dim: int) -> Integers:
    slots: Integers = (elements[:, None] * (dim + 1) + np.arange(dim + 1)).ravel()
    return slots


class Domain(Protocol):
    """Elements by their numbers, which need not all be in memory."""

    dim: int
    count: int
    named: dict[str, Integers]  # the slots of each boundary that is not periodic
    # Periodic faces by their slots, and the matrix that turns a vector from across to their side.
    rotations: list[tuple[Integers, Doubles]]

    def corners(self, elements: Integers) -> Doubles:
        """[elements, dim + 1, dim]"""

    def across(self, slots: Integers) -> tuple[Integers, Integers]:
        """The slot across each, or -1; and which of `twists` finds its vertices there."""


class Division(NamedTuple):
    """The elements of one rank, ascending, and the rank of any element."""

    elements: Integers
    owner: Callable[[Integers], Any]


class Piece:
    """One rank's faces, by their slots among its own elements.

    Those that it shares are ordered by rank, and then as that rank expects them.
    """

    def __init__(self, domain: Domain, division: Division, rank: int, ranks: int) -> None:
        sides, elements = domain.dim + 1, division.elements
        slots = slots_of(elements, domain.dim)
        across, twist = domain.across(slots)
        owner = np.where(across < 0, -1, division.owner(np.maximum(across, 0) // sides))

        self.inner = np.flatnonzero(owner == rank)
        self.opposite = np.searchsorted(slots, across[self.inner])
        self.inner_twists = twist[self.inner]

        # For each face, its number in `rotations`. The first of those turns nothing.
        self.rotations = np.stack([np.eye(domain.dim), *(turn for _, turn in domain.rotations)])
        self.turns = np.zeros(len(slots), np.int32)
        for number, (faces, _) in enumerate(domain.rotations, 1):
            self.turns[np.isin(slots, faces)] = number

        # Each side receives in the order of its own slots, and so sends in that of the other's.
        shared = np.flatnonzero((owner >= 0) & (owner != rank))
        self.received = shared[np.argsort(owner[shared], kind="stable")]
        self.sent = shared[np.lexsort((across[shared], owner[shared]))]
        self.sent_twists = domain.across(across[self.sent])[1]
        self.counts = np.bincount(owner[shared], minlength=ranks)

        is_unnamed, self.named = across < 0, {}
        for name, faces in domain.named.items():
            self.named[name] = np.flatnonzero(np.isin(slots, faces))
            is_unnamed[self.named[name]] = False
        self.unnamed = np.flatnonzero(is_unnamed)
