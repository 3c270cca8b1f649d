"""Graph networks of the field, each spelled as its own library spells it.

A builder takes a device and `small`, and returns a module with its arguments. The full size suits
a GPU of 80 GB, and the small one a test on a CPU. The spellings are part of the workload: a
compiler sees `x[index]` and `index_select` as different programs.
"""
