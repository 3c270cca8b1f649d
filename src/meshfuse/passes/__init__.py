"""Edits to a graph, in a folder for each phase. `compiler.table` lists them in order."""
