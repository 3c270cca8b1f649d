import json
from pathlib import Path

import pytest
from support import run_python, slow

from meshfuse.kernels.runtime.limits import has_known_gluon

# The most shared memory that one program may have, in KiB.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY = 512  # columns, on sm_100
TENSOR_CORES = {90: {"wgmma."}, 100: {"tcgen05.mma.", "mma."}}
WITH_ROWS = {
    f"{name}_kernel"
    for name in (
        "norm",
        "norm_backward",
        "few_rows",
        "segment_sum",
        "activation_backward",
        "unaligned_matmul",
        "shared_input_linears",
        "strided_matmul",
        "epilogue_matmul",
    )
}


@pytest.mark.parametrize(
    "capability", [89, 90, *(pytest.param(capability, marks=slow) for capability in (80, 100, 120))]
)
def test_kernels_compile_for(capability):
    finished = run_python(Path(__file__).with_name("compile_offline.py"), capability)
    assert finished.returncode == 0, finished.stderr
    kernels = [json.loads(line) for line in finished.stdout.splitlines()]
    assert {facts["kernel"] for facts in kernels} > WITH_ROWS | {"walk_kernel", "heads_kernel"}
    assert any(facts["kernel"] == "tma_matmul_kernel" for facts in kernels) == (capability == 90)
    panels = [facts for facts in kernels if facts["kernel"].startswith("panel_")]
    assert len(panels) == 3 * (capability == 90 and has_known_gluon())
    for facts in panels:
        assert facts["instructions"] == ["st.global.v4", "wgmma."], facts
        # Any more would halve the L1 cache, which gathers need.
        assert facts["shared"] <= 195 * 1024 or facts["kernel"] == "panel_norm_kernel", facts
    if capability == 90:
        _, blocks = (facts for facts in kernels if facts["kernel"] == "element_blocks")
        assert blocks["asserts"], blocks
        assert blocks["instructions"] == ["mma."], blocks
        assert not blocks["spilled"], blocks
        stages = [facts for facts in kernels if facts["kernel"] == "tiles_kernel"]
        assert len(stages) == 5
        for facts in stages:
            assert facts["instructions"] == ["st.global.v4", "wgmma."], facts
            assert not facts["spilled"], facts
            assert facts["fetched"], facts
            for vector, layout in facts["fetched"]:
                assert f"sizePerThread = [1, {vector}], threadsPerWarp = [32, 1]" in layout, facts
    for facts in kernels:
        if facts["kernel"] == "tma_matmul_kernel":  # two to a multiprocessor
            assert facts["shared"] <= 113 * 1024, facts
        instructions = facts["instructions"]
        assert facts["shared"] <= SHARED_MEMORY[capability] * 1024, facts
        assert facts["spilled"] <= 64, facts
        assert facts["tensor_memory"] <= TENSOR_MEMORY, facts
        # The stages around a maximum have to compute the same bits, so they fuse no multiply-add.
        assert facts["fused"] or facts["kernel"] == "walk_kernel", facts
        assert not facts["float_atomics"], facts
        if facts["kernel"] in WITH_ROWS and facts["half"]:
            assert "st.global.v4" in instructions, facts
        if (
            facts["kernel"].startswith(("norm", "few_rows", "part_"))
            and facts["half"]
            and not facts["sums"]
        ):
            # Rows, weights and biases move 128 bits at a time; indices and statistics singly.
            assert set(facts["loads"]) <= {"ld.global.v4.b32", "ld.global.b32"}, facts
        if facts["kernel"] in (
            "epilogue_matmul_kernel",
            "unaligned_matmul_kernel",
            "strided_matmul_kernel",
        ):
            tensor_cores = TENSOR_CORES.get(capability, {"mma."})
            assert bool(tensor_cores.intersection(instructions)) == facts["half"], facts
