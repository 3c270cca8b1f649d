"""Row programs with dense layers, which run on tiles of rows with their weights on chip.

| File        | Job                                                              |
|-------------|------------------------------------------------------------------|
| `recording` | Dense layers and their derivatives, for the recorder             |
| `stages`    | What one kernel computes, and what that takes of a multiprocessor |
| `schedule`  | Cutting a program into stages, and choosing what forward keeps   |
| `printer`   | Printing a stage as Triton functions                             |
"""
