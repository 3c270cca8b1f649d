"""Making sure, before the first step, that training leaves out none of the files it was given.

Files may well hold more than is used: other variables, the hours between the frames, or a longer
period of one variable. What is refused is a file whose times give no frame at all, and a frame that
lacks only some of its levels.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pandas as pd

from meshfuse.graphcast.data.accumulations import RAIN_WINDOW
from meshfuse.graphcast.data.reader import Data
from meshfuse.graphcast.data.timing import valid_times
from meshfuse.graphcast.errors import InputError, listed
from meshfuse.graphcast.variables import PRECIPITATION

Times: TypeAlias = pd.DatetimeIndex
Narrow = Callable[[Times], Times]

_REMEDY = "Complete the file, or leave it out by `files` or `period`"


def _in_step(times: Times, whole: Times, step: np.timedelta64) -> Times:
    """Those of `times` that are a number of steps from a whole frame; all, if there is none."""
    if not len(whole):
        return times
    return times[((times - whole[0]) % step).isin((whole - whole[0]) % step)]


def _lost(times: Times, usable: Times) -> Times:
    """A file's unusable times, if the file is as good as unused; otherwise none.

    One usable time does not count in a longer file, since its neighbour may repeat that time.
    """
    lost = times.difference(usable)
    return lost if len(times) - len(lost) <= (len(times) > 2) else lost[:0]


def _left_out(data: Data, member: int, source: str, time: pd.Timestamp) -> InputError:
    names = data.stored(data.task.variables)
    lacking = [name for name in names if time not in data.times([name], member)]
    cause = data.why_lacking(lacking, time, member)
    cause = cause or f"no file has {listed(lacking)} at {time}. {_REMEDY}"
    return InputError(f"{source} would be left out, since {cause}")


def _before_the_rain(dry: Times, whole: Times, step: np.timedelta64) -> Times:
    """Those of `dry` that lack precipitation because they begin a series, as an analysis does."""
    offsets = step * np.arange(1, max(int(RAIN_WINDOW // step), 1) + 1)
    leads_in = np.any([(dry + offset).isin(whole) for offset in offsets], 0)
    return dry[leads_in & ~(dry - step).isin(whole)]


def check_member(data: Data, member: int, used: Times, in_period: Narrow) -> None:
    """`used` are the frames of the member's samples."""
    names, step = data.stored(data.task.variables), data.task.step
    whole = data.times(data.task.variables, member)
    # These are the times at which all is there but, perhaps, the precipitation.
    dry = data.times([name for name in names if name != PRECIPITATION], member)
    usable = whole.union(used).union(_before_the_rain(dry, whole, step))
    held: dict[str, Times] = defaultdict(lambda: Times([]))
    for name in names:
        variable, label = data.variable(name, member)
        if len(partial := _in_step(in_period(variable.partial_times(label)), whole, step)):
            raise InputError(variable.why_lacking(label, partial[0]))
        for source, times in variable.times_by_source(label).items():
            # Precipitation at other times may be there only to be added or subtracted.
            wanted = times.intersection(dry) if name == PRECIPITATION and len(names) > 1 else times
            held[source] = held[source].union(wanted)
        repeated = variable.repeated_times(label).intersection(used)
        for time in repeated.intersection(variable.times(label)):
            data.field(name, time, member, variable.levels, check=False)  # which compares them
    for source, times in held.items():
        if len(lost := _lost(_in_step(in_period(times), whole, step), usable)):
            raise _left_out(data, member, source, lost[0])


def check_unread_files(data: Data, in_period: Narrow) -> None:
    """A file without any of the task's variables is fine beside others that cover its times."""
    step, each = data.task.step, [data.times(data.task.variables, m) for m in range(data.members)]
    whole = each[0].append(each[1:]).unique().sort_values()
    read = data.sources_read()
    for source, dataset in data.sources:
        if source in read or (clock := valid_times(dataset)) is None or not len(whole):
            continue
        times = Times(clock.values.ravel()).dropna().round("min").unique()
        if len(times) == 1:  # a static field may carry any date
            times = times[(times >= whole[0] - step) & (times <= whole[-1] + step)]
        times = _in_step(in_period(times), whole, step)
        if len(lost := _lost(times, whole)):
            raise InputError(
                f"{source} would be left out, since it has none of the task's variables at "
                f"{lost[0]}, only {listed(dataset.data_vars)}. Rename them, or "
                "leave the file out by `files` or `period`"
            )
