"""Phase 2: runs of calls become operators that launch our kernels."""
