"""Runs MIRGE-Com's combozzle driver for ten steps, with only its line for the context replaced.

python -m mpi4py combozzle.py numpy reference.npz
python -m mpi4py combozzle.py compiled ours.npz --against reference.npz
"""

import argparse
import os
import warnings
from pathlib import Path
from typing import Any

import mirgecom.steppers
import numpy as np
from arraycontext import flatten
from grudge.array_context import MPINumpyArrayContext
from operators import TOLERANCE, uncompiled_context

from meshfuse.arraycontext import TorchArrayContext

DRIVER = Path(mirgecom.__file__).parents[1] / "examples" / "combozzle.py"
LINE = "actx = initialize_actx(actx_class, comm)"
STEPS, STEP = 10, 1e-13  # the driver's own step


def run(context: type, settings: list[str]) -> np.ndarray:
    """Each field before and after the steps."""
    source, states = DRIVER.read_text(), []
    assert source.count(LINE) == 1
    driver = {"__name__": "combozzle"}
    exec(compile(source.replace(LINE, "actx = actx_class(comm)"), DRIVER, "exec"), driver)

    def advance_and_keep(state: Any, **options: Any) -> tuple[int, float, Any]:
        steps, t, final = mirgecom.steppers.advance_state(state=state, **options)
        assert steps == STEPS
        for cv, _seed in (state, final):
            actx = cv.array_context
            states.append([actx.to_numpy(flatten(field, actx)) for field in cv.join()])
        return steps, t, final

    driver["advance_state"] = advance_and_keep
    Path("settings.yaml").write_text(
        "\n".join([f"t_final: {(STEPS - 1e-6) * STEP:.9e}", *settings])
    )
    driver["main"](context, input_file="settings.yaml")
    return np.array(states)


def errors(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """Of the final state, for each field by its size. Ten such steps change little, so also of the
    change in the species, by its size. The gas is at rest, so momentum goes by density x sound."""
    sizes = abs(theirs[1]).max(-1)
    sizes[2:5] = np.sqrt(sizes[0] * abs(sizes[1]))
    state = abs(ours[1] - theirs[1]).max(-1) / np.where(sizes > 0, sizes, 1)
    changes = [(states[1] - states[0])[5:] for states in (ours, theirs)]
    return state.max(), abs(changes[0] - changes[1]).max() / abs(changes[1]).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["numpy", "eager", "quick", "compiled"])
    parser.add_argument("output")
    parser.add_argument("--against")
    parser.add_argument("--set", action="append", default=[], help="a line of the input file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.mode == "eager":
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
    contexts = {"numpy": MPINumpyArrayContext, "quick": uncompiled_context()}
    result = run(contexts.get(options.mode, TorchArrayContext), options.set)
    np.savez(options.output, result)
    if options.against:
        state, change = errors(result, np.load(options.against)["arr_0"])
        print(f"combozzle, {options.mode}: state {state:.1e}, change in the species {change:.1e}")
        assert state <= TOLERANCE
        assert change <= 1e-6  # the change is about 1e-8 of the state
