"""When a rewrite pays."""

# Below this the library's kernels are as fast as ours, and launches are most of the time.
MIN_BYTES = 8 << 20
# Projections and index plans add launches, so the GPU needs more to do while the host makes them;
# more still where the plan is all that is gained. In a CUDA graph the host makes none.
MIN_BYTES_WITH_PLAN = 32 << 20
MIN_BYTES_FOR_PLAN_ALONE = 128 << 20
