"""Phase 3: the last edits before autograd, on the operators that fusion left."""
