"""Every private or experimental name of PyTorch that meshfuse uses, in a file for each subject.

A new release of PyTorch changes this package only. Callers write `internals.name`. Dynamo and
Inductor are imported inside the functions, because they take seconds to load.
"""

# ruff: noqa: F403
from meshfuse.internals.attention import *
from meshfuse.internals.autograd import *
from meshfuse.internals.benchmarking import *
from meshfuse.internals.caches import *
from meshfuse.internals.collectives import *
from meshfuse.internals.devices import *
from meshfuse.internals.dispatch import *
from meshfuse.internals.dynamo import *
from meshfuse.internals.fake_tensors import *
from meshfuse.internals.graph_breaks import *
from meshfuse.internals.inductor import *
from meshfuse.internals.meta_tracing import *
from meshfuse.internals.operators import *
from meshfuse.internals.partitioner import *
from meshfuse.internals.pytrees import *
from meshfuse.internals.retracing import *
from meshfuse.internals.shapes import *
