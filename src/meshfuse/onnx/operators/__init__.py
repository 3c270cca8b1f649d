"""The operators, a family a file. Importing a family enters it in the table."""

from meshfuse.onnx.operators import (  # noqa: F401
    activations,
    attention,
    casts,
    convolution,
    creation,
    elementwise,
    indexing,
    layout,
    norms,
    products,
    random,
    reductions,
    resizing,
    runtime_attention,
    runtime_fusions,
    shapes,
)
from meshfuse.onnx.operators.table import OPERATORS as OPERATORS
