"""The `batch` rule: `join` rewrites the subgraphs that the two searches beside it find."""
