"""When a rewrite pays: the thresholds of all passes, each with its reason or its measurement.

Figures are from an H100 unless they say otherwise, and `meshfuse bench SUITE` repeats them. A
threshold with no figure beside it is a judgement, for the reason given. The option "meshfuse.force"
lifts the conditions that go through `Context.require_gain` and `Context.require_large`.

An operator that chooses between kernels needs its figures at run time, so those are in `ops`:
`layer.py` and `cublas.py` (our matmul or cuBLAS), `axes.py` and `short_contraction.py`
(contractions), and `functional/dispatch.py` (uncompiled calls).
"""

# All rules on a GPU, in bytes of the edge tensor or of whatever the rule computes.

# Below this, PyTorch's kernels are as fast as ours, and launches are most of the time. In a CUDA
# graph the host launches nothing, so there this value replaces the two larger ones.
MIN_BYTES = 8 << 20
# Projections and index plans add launches, so the GPU needs more to do while the host makes them.
# In `layers`, edge tensors of 40 MiB (10,242 nodes, width 256) train at stock's speed. In
# `processor`, those of 320 MiB train at 2.16 times its speed.
MIN_BYTES_WITH_PLAN = 32 << 20
# For a segment sum whose rows come from no matmul, where replacing the atomics is the only gain.
MIN_BYTES_FOR_PLAN_ALONE = 128 << 20

# batch, in calls. In `dg`, each neighbouring rank adds 97 calls, and with 26 of them the rule cuts
# a call from 1.22 to 0.47 ms and a cold compile from 57 to 17 s.

BATCH_MIN_CALLS = 3  # in each subgraph, after one is subtracted for each join beyond the first
BATCH_MIN_SAVED = 12  # such as a flux of 6 calls on three boundaries
# Equal lengths are less often one function on other data, and more often a model's branches.
BATCH_MIN_EQUAL_SUBGRAPHS = 3
BATCH_MIN_EQUAL_CALLS = 6
BATCH_MIN_EQUAL_SAVED = 48  # also for subgraphs that are joined as wholes
# A subgraph with a result this large repays its own launches. It is joined only as one of
# `BATCH_MANY` or more, and if it is at most half of their total.
BATCH_LARGE_BYTES = 1 << 20
BATCH_MANY = 8

# elements. In `dg`, it saves 660 MiB and moves 120, and its kernels take 0.11 ms instead of 0.45.

ELEMENTS_MIN_SAVED = 64 << 20  # in bytes; with less, the cache holds the products' operands anyway
# Of the bytes that it still moves. A stage of `scaling` saves about as many as it moves, and with
# the kernel its step takes 1.3 ms instead of 2.7.
ELEMENTS_MIN_SAVED_SHARE = 0.75
# The columns of the longest phase, over the elements that fit in shared memory. With fewer, a
# multiprocessor has under two warps for each of its schedulers, and mostly waits.
ELEMENTS_MIN_LANES = 256
# For each byte saved, padding included. At a third of their peak rate, the float64 tensor cores
# then take as long as those bytes did. `dg`'s kernel makes 0.9.
ELEMENTS_MAX_MULTIPLIES_A_BYTE = 4
ELEMENTS_MAX_REPEATS = 2  # its arithmetic over the program's own, as when a table is gathered twice
# A value that others read too is computed again if its longest chain has at most this many calls,
# as an ideal gas's pressure has. Otherwise it is read from memory.
ELEMENTS_MAX_REPEATED_DEPTH = 16
# Beside a kernel that pays, smaller sets of elements or faces get kernels that only save launches.
# In `dg`, a curved wall then has 15 launches instead of 100.
ELEMENTS_MAX_SMALL_SETS = 6  # each takes about a second to compile
ELEMENTS_MAX_UNJOINED_SETS = 2  # `batch` first joins more boundaries than this
ELEMENTS_MIN_BOUNDARY_CALLS = 8  # Inductor makes one kernel of fewer anyway
ELEMENTS_PHASE_SIZE = 400  # operations; a longer flux is cut into stages, so that it does not spill

# fields

FIELDS_MIN_BYTES = 1 << 20

# split_linear. In `cpu`, on two cores of an EPYC, a network of width 256 trains 1.35 times as fast.

# The gather moves rows of the output's width instead of the table's. So a table stays as it is if
# the output is more than this many times as wide.
SPLIT_MAX_WIDENING = 4
SPLIT_MIN_CPU_MULTIPLIES = 1 << 21  # that the split has to save
# A CPU computes unrounded terms in float32. With AMX, half precision is several times as fast.
AMX_SPEED = 4
# With dynamic shapes, the graph is kept until a table has this many times the gathered rows.
SPLIT_MAX_TABLE_GROWTH = 1.25
# The gradient of a difference of two rows is summed in the output's width instead of the table's,
# which saves a matmul on the edges and costs a few passes over the nodes.
DIFFERENCE_MAX_WIDENING = 2
DIFFERENCE_MIN_DEGREE = 4

# attention, under a mask that may be sparse

# The multiplies a second of PyTorch's kernels with a mask, in float32 and in half precision.
ATTENTION_RATE = 15e12
HALF_ATTENTION_RATE = 140e12
# Of all layers that share a mask. If it turns out dense, the plan and the wait for it are lost.
MASK_PLAN_MIN_SECONDS = 4e-3
MASKED_ATTENTION_MIN_SECONDS = 1e-4  # of one layer, which should take longer than its launch
# Of one layer's forward, where the host waits to learn whether the mask is sparse. It then has no
# lead over the GPU, so a layer has to take longer than its launches. Layers of 0.5 ms trained at
# 0.95 of stock's speed under a dense mask, and on a slow host at 0.72; under a triangle at 0.81.
MASK_WAIT_MIN_SECONDS = 1e-3
# The share of the keys that the tiles may list. With all of them, our forward kernel takes 0.8 of
# PyTorch's time in float32. In half precision a triangle, which lists half of them, trains in 0.94
# of PyTorch's time with heads of 32, and in 0.73 or less with heads of 64 or 128.
MAX_LISTED_SHARE = 0.6
HALF_MAX_LISTED_SHARE = 0.55

# affine, for linears of one input. At BERT's size the merged launch takes the GPU a sixth longer
# than cuBLAS's three, and takes the host half as long.

SHARED_INPUT_MAX_MULTIPLIES = 1 << 30  # in each linear; a larger one fills the GPU by itself
# Past that the GPU loses a little and the host gains, which pays while launching a matmul takes as
# long as computing it. That is about 20 µs, or this much work in half precision.
MULTIPLIES_IN_A_LAUNCH = 6 * 10**9
ELEMENTS_IN_A_LAUNCH = 3 * 10**7
SHARED_INPUT_FEW_ROWS = 64  # up to this, reading the weights takes all the time, at any depth

# norm. Backward writes and reads float32 sums for each member, which should be few beside its rows.

MEMBER_MIN_ROWS = 64
# A linear that gives each row its scale or offset is computed in the norm's kernel up to this many
# inputs. One with far more is an ordinary layer, and the rule does not mention it.
# Not timed: each row reads the whole weight from the cache, so the depth is kept to anemoi's.
CONDITION_MAX_DEPTH = 4
CONDITION_NEAR_DEPTH = 16

# segment_sum. In `layers`, a graph convolution trains 4.3 times as fast as stock's in bfloat16.

# Sorting moves about this many bytes for each row, so thinner rows are better added with atomics.
SEGMENT_MIN_ROW_BYTES = 64

# messages

# A linear with up to this many inputs is computed in the kernel, by a multiply-add for each input.
THIN_MAX_DEPTH = 16
# It is folded into the nodes instead if a head is this many times as wide as those inputs, and no
# wider than one tile of `kernels/graph/heads.py`.
FOLD_MIN_WIDENING = 2
FOLD_MAX_HEAD = 256

# dense_layers. In `widths`, a step at width 192 takes 12.0 ms instead of 14.2, and with three
# linears 15.9 instead of 19.4. Narrower layers gain more.

DENSE_MIN_BYTES = 4 << 20  # without a plan, it takes fewer launches than what it replaces
DENSE_MAX_WEIGHT = 192 * 192
DENSE_MAX_TF32_WEIGHT = 160 * 160  # the backward of 256 x 128 spills 184 bytes
# Wider rows and TF32 leave a thread hardly any registers. With more layers or inputs such
# kernels spill, and a kernel that spills takes several times as long.
DENSE_NARROW_WIDTH = 128
DENSE_MAX_CROWDED_LAYERS = 2
DENSE_MAX_CROWDED_INPUTS = 3

# prologue. A `torch.cat` of 26 pieces takes an H100's host 14 µs. Large tensors hide that, and
# PyTorch's kernel copies them in wider words.

JOINS_MIN_COUNT = 2
JOINS_MAX_ELEMENTS = 1 << 22  # of each result

# matmul. In `matmul`, folding the copies of 32 MiB operands gives 1.4 to 2.5 times stock's speed.

MATMUL_MIN_SAVING = 4 << 20  # in bytes moved; less is within the error of `ops/axes.py`'s estimates

# matmul_norm. On a million rows of width 512, a linear and its norm take 1.05 ms instead of 1.61,
# and with a residual 1.28 instead of 1.94. Writing the linear's result for backward leaves a gain
# of 6 to 10%, and none beside a float32 residual. The sizes are those that the panels take.

MATMUL_NORM_DEPTHS = range(8, 513, 8)
MATMUL_NORM_WIDTHS = range(256, 1025, 8)
MATMUL_NORM_MIN_ELEMENTS = 18_000_000

# ranges. The plain network in `graphcast` takes 5.8 GiB instead of 10.1, and 56.4 ms instead of
# 53.8. Halving the ranges saves 0.2 GiB, at twice the launches.

RANGE_BYTES = 192 << 20  # of the widest tensor of one range
RANGE_THIN_SHARE = 1 / 8  # of that tensor's width; such an input is permuted whole
# A wider input is copied range by range, which costs a pass over it. So its tensors have to be
# large enough to decide whether a mesh fits.
RANGE_MIN_BYTES_WITH_COPY = 4 << 30


def repays_ranges(rows: int, sums: int) -> bool:
    """In bytes. The sums and two ranges then lie beside the tables, where one whole tensor did."""
    return rows >= sums + 3 * RANGE_BYTES


# open_epilogues. A deeper or wider matmul is bound by the tensor cores, where cuBLAS is faster.
# `schnet_forces` takes 32 ms with the kernel. An earlier run without it took 37.

EPILOGUE_MAX_DEPTH = 256
EPILOGUE_WIDTHS = range(64, 513, 16)
EPILOGUE_MIN_BYTES = 64 << 20  # of the result; the next kernel finds a smaller one in the cache

# casts

CASTS_MIN_COUNT = 8  # in one launch
CASTS_MAX_ELEMENTS = 1 << 22  # of one tensor: it takes the GPU as long as a launch takes the host
CASTS_MAX_ELEMENTS_TOGETHER = 1 << 24  # bounds the memory of copies that are made early, or late

# The memory budget. Only the ratios of these rates matter: they order what is computed again.

BYTES_A_SECOND = 3e12
HALF_MULTIPLIES_A_SECOND = 300e12
MULTIPLIES_A_SECOND = 30e12
BUDGET_MIN_SHARE = 1e-3  # of the saved bytes; each smaller tensor would cost a launch for nothing
# The least ratio between the estimated peaks of two budgets that differ at all. The estimate for
# `processor` is within 0.08 GiB, or 3%, of what Inductor's code allocates on a CPU.
BUDGET_STEP = 1.04
