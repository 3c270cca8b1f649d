"""Phase 1: algebra that does less work, on any device."""
