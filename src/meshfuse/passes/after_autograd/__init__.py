"""Phase 4: edits to the forward and backward graphs, which are functional ATen code."""
