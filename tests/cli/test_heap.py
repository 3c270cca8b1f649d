import platform

import pytest
from support import run_python

FAULTS_IN_TEN_STEPS = """
import resource, sys
from meshfuse.cli.heap import keep_freed_memory

if sys.argv[1] == "keep":
    keep_freed_memory()
b"1" * 2**26
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    b"1" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_memory_is_not_faulted_in_again():
    kept, returned = (
        int(run_python("-c", FAULTS_IN_TEN_STEPS, choice).stdout) for choice in ("keep", "return")
    )
    assert 10 * kept < returned
