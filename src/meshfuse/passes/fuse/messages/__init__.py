"""The rule `messages`, in the order in which it works.

| File                    | Job                                                                  |
|-------------------------|----------------------------------------------------------------------|
| `steps`, `thin_linears` | What one call is to a row program                                    |
| `region`                | Which calls one program replaces                                     |
| `first_layers`          | A region that ends in a matmul, and not in a reduction               |
| `folds`                 | Which thin linears can leave the edges                               |
| `record`, `loads`       | Running the region on one row, to get its program and its operands   |
| `rule`                  | Deciding                                                             |
| `replacement`, `emit`   | Editing the graph                                                    |
"""
