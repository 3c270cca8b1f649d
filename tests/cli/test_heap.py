import platform

import pytest
from support import run_python

from meshfuse.cli import heap

FAULTS_IN_TEN_STEPS = """
import resource, runpy, sys

if sys.argv[1] == "keep":
    runpy.run_path(sys.argv[2])["keep_freed_memory"]()  # an import would bring in PyTorch
b"1" * 2**26
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    b"1" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_memory_is_not_faulted_in_again():
    kept, returned = (
        int(run_python("-c", FAULTS_IN_TEN_STEPS, choice, heap.__file__).stdout)
        for choice in ("keep", "return")
    )
    assert 10 * kept < returned
