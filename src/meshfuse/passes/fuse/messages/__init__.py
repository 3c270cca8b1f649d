"""The rule `messages`, in the order in which it works.

| File                    | Job                                                                  |
|-------------------------|----------------------------------------------------------------------|
| `steps`, `thin_linears` | What one call is to a row program                                    |
| `region`                | Which calls one program replaces                                     |
| `folds`                 | Which thin linears can leave the edges                               |
| `record`, `loads`       | Running the region on one row, to get its program and its operands   |
| `rule`, `emit`          | Deciding, and editing the graph                                      |
"""
