"""Gradients with `create_graph=True` through a compiled graph, whose own backward has no backward.

| File        | Job                                                                              |
|-------------|----------------------------------------------------------------------------------|
| `diversion` | Catching a backward that is called with gradients on                             |
| `keeping`   | Holding a call's inputs until then, at little cost to programs that never ask    |
| `masks`     | Getting the masks of dropout out of the compiled graph                           |
| `replay`    | The graph and its gradient as one function, which is compiled like any other     |
"""
