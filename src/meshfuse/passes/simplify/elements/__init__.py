"""The rule `elements`.

`assignments` turns writes into calls, `calls` reads single calls, `regions` groups them, `record`
writes a region down as a program, and `rule` decides whether that pays and edits the graph.
"""
