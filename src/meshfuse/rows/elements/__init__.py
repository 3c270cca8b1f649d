"""Row programs whose rows are the elements of a mesh, as in a discontinuous Galerkin solver.

`lazy` turns PyTorch calls into formulas for one entry of their result, which are written in
`scalars`. `schedule` arranges those in pointwise phases and matrix products, and `printer` prints
them as a Triton kernel.
"""
