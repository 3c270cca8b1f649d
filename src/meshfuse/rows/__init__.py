"""Row programs: what happens to one edge between its gathers and the reductions over segments.

`recorder` writes a `program` down by running PyTorch code, forward and backward, on a single row.
`schedule` cuts it into stages, each of which is one walk over an index's segments, and `printer`
turns a stage into Triton functions.
"""
