"""Reading a field once for all the forecasts that are valid at its time."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from meshfuse.arrays import Singles

Key = TypeVar("Key", bound=Hashable)

_KEPT_BYTES = 1 << 29


class Reused(Generic[Key]):
    """`read`, with each field kept until the last of its `uses`, as far as the limit allows.

    Ten-day forecasts from every day meet each analysis ten times, and a remote store would send it
    as often.
    """

    def __init__(self, read: Callable[[Key], Singles], uses: Iterable[Key]) -> None:
        self._read, self._uses = read, Counter(uses)
        self._kept: dict[Key, Singles] = {}

    def __call__(self, key: Key) -> Singles:
        values = self._kept.pop(key) if key in self._kept else self._read(key)
        self._uses[key] -= 1
        if self._uses[key] > 0 and (len(self._kept) + 1) * values.nbytes <= _KEPT_BYTES:
            self._kept[key] = values
        return values
