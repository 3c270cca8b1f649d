"""The rule `dense_layers`. Its steps, loads and edits are those of `messages`, but for these.

| File     | Job                                                       |
|----------|-----------------------------------------------------------|
| `gates`  | Cutting a gated linear in two, before the other rules     |
| `layers` | What a linear is to a row program                         |
| `region` | Which calls one program replaces                          |
| `record` | Running the region on one row, to get its program         |
| `rule`   | Deciding                                                  |
"""
