"""Reading Gmsh's files.

meshio drops reversed entities, second groups and partitions, and Gmsh's own package does not load
without OpenGL and X11. So the files are parsed here: `sections` turns bytes into numbers, `parsing`
turns numbers into a file's `Contents`, and `reading` builds the mesh from those.
"""

from meshfuse.dg.gmsh.reading import read_gmsh

__all__ = ["read_gmsh"]
