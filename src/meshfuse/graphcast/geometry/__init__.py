"""The grid, the mesh and the three graphs between them, in NumPy and SciPy.

Which edges exist depends on the last bit of the coordinates, so the precision of each step is part
of the model.
"""
