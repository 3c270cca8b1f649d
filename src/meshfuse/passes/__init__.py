"""Edits to a graph, in a folder for each phase. `compiler.pipeline` lists them in order."""
