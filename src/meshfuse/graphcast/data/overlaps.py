"""Choosing among the fields that the files hold for one variable, level, member and time.

The shortest lead wins, so an analysis beats any forecast. Then ERA5's final release beats its
preliminary one. The fields that remain must agree, to the precision that they were stored with.
The order of the files never matters.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from meshfuse.arrays import Singles
from meshfuse.graphcast.data.piece import Records
from meshfuse.graphcast.data.timing import FINAL, PRELIMINARY
from meshfuse.graphcast.errors import InputError

_OF_SPREAD, _OF_SIZE = 1e-4, 1e-6  # what rounding and a conversion of units may change


class Candidate(NamedTuple):
    values: Singles  # [lat, lon], in the model's units
    what: str  # the variable and its file
    precision: Callable[[float], float]  # the step of its packing, given its spread


def best(records: Records) -> Records:
    """The positions of the records that no other beats."""
    is_best = records["lead"] == records["lead"].min()
    if (records["release"][is_best] == FINAL).any():
        is_best &= records["release"] != PRELIMINARY
    return np.flatnonzero(is_best)


def _better(first: Candidate, second: Candidate, where: str) -> Candidate:
    """The more precise of two fields that have to agree."""
    masked = np.isnan(first.values) & np.isnan(second.values)
    for candidate in (first, second):
        if not (np.isfinite(candidate.values) | masked).all():
            return candidate  # which the caller refuses, with the count of such values
    spread = float(np.nanmax(first.values) - np.nanmin(first.values))
    rounding = _OF_SPREAD * spread + _OF_SIZE * float(np.nanmax(abs(first.values)))
    gap = float(np.nanmax(abs(first.values - second.values)))
    if gap > rounding + first.precision(spread) + second.precision(spread):
        both = f"{first.what} and {second.what}"
        who = f"two fields of {first.what}" if first.what == second.what else both
        raise InputError(
            f"{who} differ by up to {gap:.3g}{where}, and neither has a shorter lead or a later "
            "release; give only the one that is meant"
        )
    # Their bytes settle a tie, so that the order of the files does not.
    return min(first, second, key=lambda one: (one.precision(spread), one.values.tobytes()))


def choose(records: Records, read: Callable[[int], Candidate], where: str) -> Singles:
    """`read` takes a position in `records`. A field that is all NaN is padding, and no data."""
    left, chosen = np.arange(len(records)), None
    while chosen is None and len(left):
        tried = left[best(records[left])]
        for position in tried:
            candidate = read(int(position))
            if not np.isnan(candidate.values).all():
                chosen = candidate if chosen is None else _better(chosen, candidate, where)
        left = np.setdiff1d(left, tried)
    return (chosen or candidate).values
