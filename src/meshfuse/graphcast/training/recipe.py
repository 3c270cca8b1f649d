"""A run's recipe: all that has to stay the same for the run to be resumed."""

import hashlib
import itertools
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from meshfuse.graphcast.checkpoint import Checkpoint
from meshfuse.graphcast.statistics import Statistics
from meshfuse.graphcast.training.samples import Samples, fingerprint
from meshfuse.graphcast.training.settings import TrainingSettings

Recipe = dict[str, Any]

TRAINED_ON = "the samples"  # without the validation's, so this entry may change
_ALL_SAMPLES = "the data's samples"
SAVED_STATISTICS = "the statistics in the folder"
_FREE_SETTINGS = {"steps", "save_every", "max_memory", "compile", "graph_ranks"}
# So much of the data is read for the checksum of its values.
_CHECKED_BYTES = 2 << 30
_CHECKED_FIELDS = 4096


def _checksum_of_values(everything: Samples, trained_on: Samples) -> str:
    """Of all frames if they are few, and otherwise of single levels that are spread over them."""
    data = everything.data
    frames = [(m, time) for m, times in enumerate(everything.frames) for time in times]
    variables = {
        name: data.variable(name, 0)[0].levels for name in data.stored(data.task.variables)
    }
    singles = [(name, [level]) for name, levels in variables.items() for level in levels]
    affordable = _CHECKED_BYTES // (4 * int(np.prod(data.domain.grid.shape)))
    probes: Any = itertools.product(frames, variables.items())
    if len(frames) * len(singles) > affordable or len(frames) * len(variables) > _CHECKED_FIELDS:
        places = np.linspace(0, len(frames) - 1, min(affordable, _CHECKED_FIELDS)).round()
        probes = zip((frames[int(place)] for place in places), itertools.cycle(singles))
    checksum = hashlib.sha256()
    for name in sorted(data.domain.statics):
        checksum.update(data.domain.statics[name].numpy().tobytes())
    present = {(m, name): data.times([name], m) for m in range(data.members) for name in variables}
    for (member, time), (name, levels) in probes:
        if time in present[member, name]:
            # A NaN is refused now, since mending it later would change the checksum.
            check = time in trained_on.frames[member]
            checksum.update(data.field(name, time, member, levels, check).tobytes())
    return checksum.hexdigest()[:16]


def write_recipe(
    training: TrainingSettings,
    first: Checkpoint,
    statistics: Statistics | None,
    everything: Samples,
    trained_on: Samples,
) -> Recipe:
    """`everything` has the validation's samples too, where those are among the training data."""
    tables = {
        "training": training.model_dump(exclude=_FREE_SETTINGS),
        "model": asdict(first.architecture),
        "task": asdict(first.task),
    }
    recipe = {f"{name}.{k}": value for name, table in tables.items() for k, value in table.items()}
    recipe["the first weights"] = first.checksum() if first.weights else "random"
    recipe["the statistics"] = statistics.fingerprint() if statistics else "computed"
    recipe["the grid"] = str(everything.data.domain.grid)
    recipe[TRAINED_ON] = fingerprint(trained_on.numbers())
    recipe[_ALL_SAMPLES] = fingerprint(everything.numbers())
    recipe["the data's values"] = _checksum_of_values(everything, trained_on)
    return json.loads(json.dumps(recipe))


def _lacks_one_period(stored: str, everything: Samples) -> bool:
    """Whether `stored` is the fingerprint of these samples less those of some period."""
    numbers = everything.numbers()
    times, count = np.sort(numbers[:, 1]), len(numbers) - int(stored.split()[0])
    if count <= 0:
        return fingerprint(numbers) == stored
    periods = dict.fromkeys(zip(times, times[count - 1 :], strict=False))
    return any(
        fingerprint(numbers[(numbers[:, 1] < first) | (numbers[:, 1] > last)]) == stored
        for first, last in reversed(periods)  # the last years are the usual ones to hold out
    )


def changes(before: Recipe, now: Recipe, everything: Samples, validates: bool) -> list[str]:
    """What keeps a run with the recipe `before` from being resumed."""
    changed = [key for key, value in before.items() if now.get(key, value) != value]
    # The first release recorded only the samples that were trained on. There, a change is put down
    # to [validation] if the run has one, and if leaving out some period gives those samples.
    if TRAINED_ON in changed and (
        _ALL_SAMPLES in before or (validates and _lacks_one_period(before[TRAINED_ON], everything))
    ):
        changed.remove(TRAINED_ON)
    return [f"{key} from {before[key]} to {now[key]}" for key in changed]
