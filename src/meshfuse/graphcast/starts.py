"""The times from which a run forecasts."""

from collections.abc import Sequence

import pandas as pd

from meshfuse.graphcast.data.reader import as_timestamp
from meshfuse.graphcast.errors import InputError

MAX_STARTS = 100_000


def list_starts(
    starts: Sequence[object], until: object | None = None, every: int | None = None
) -> list[pd.Timestamp]:
    """Each of `starts` once; or the range from the only one to `until`, `every` hours apart."""
    times = list(dict.fromkeys(map(as_timestamp, starts)))
    if until is None and every is None:
        return times
    if until is None or every is None or len(times) != 1:
        raise InputError("a range of starts needs one --start, with both --until and --every")
    first, last = times[0], as_timestamp(until)
    if last < first:
        raise InputError(f"--until {last} is before --start {first}")
    count = int((last - first) / pd.Timedelta(hours=1)) // every + 1
    if count > MAX_STARTS:
        raise InputError(f"the range has {count:,} starts, past {MAX_STARTS:,}; split it")
    return [first + pd.Timedelta(hours=every * place) for place in range(count)]
