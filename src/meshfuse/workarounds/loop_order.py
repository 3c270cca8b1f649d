"""Before PyTorch 2.16, a fused loop on a CPU may read a tensor before a scatter has added to it.

    return w + v[0], w + u.index_add(0, i, v)        the second result lacks the added rows

To fuse two loops, Inductor gives one of them the other's ranges and works out its reads again. That
drops the in-place writes which the loop has to follow, so they are put back.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from meshfuse import internals

FIXED_IN = (2, 16)


def writes_stay_ordered() -> AbstractContextManager[Any]:
    """For the time in which Inductor compiles a graph."""
    if torch.__version__ >= FIXED_IN:  # type: ignore[operator]
        return nullcontext()
    return internals.keeping_order_of_resized_loops()
