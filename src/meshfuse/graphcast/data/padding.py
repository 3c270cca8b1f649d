"""Stores whose axis of time is longer than their data, with NaN before and after it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache

import pandas as pd

_SCANNED = 16  # so many times at each end are looked at one by one, and the rest by bisection
_HALVINGS = 10  # data is found if it fills a thousandth of the axis


def _coarse_to_fine(count: int) -> Iterator[int]:
    """Both ends, then the middle, then the quarters, and so on."""
    for parts in (2**halvings for halvings in range(_HALVINGS + 1)):
        yield from ((count - 1) * part // parts for part in range(parts + 1))


def without_padding(
    times: pd.DatetimeIndex, is_blank: Callable[[pd.Timestamp], bool]
) -> pd.DatetimeIndex:
    """`times` less the blank ones at both ends; all of them, if none is found to hold data.

    Without padding, this reads only the first and the last field.
    """

    @cache
    def is_filled(place: int) -> bool:
        return not is_blank(times[place])

    def first_filled(places: range) -> int:
        """The last of `places` is filled."""
        near = next(filter(is_filled, places[:_SCANNED]), None)
        return places[bisect_left(places, True, key=is_filled)] if near is None else near

    inside = next(filter(is_filled, _coarse_to_fine(len(times))), None) if len(times) else None
    if inside is None:
        return times
    first, last = map(first_filled, (range(inside + 1), range(len(times) - 1, inside - 1, -1)))
    return times[first : last + 1]
