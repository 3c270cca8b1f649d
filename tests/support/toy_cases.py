"""Cases that the harness's processes can import."""

import os
import time

import torch

from meshfuse.bench.results import Result


def takes_a_turn(delay, job):
    """Reports when it ran a step, and when it had its turn. All processes share this clock."""
    time.sleep(delay)
    ready = job.when_memory_allows(time.time)
    job.wait_for_turn()
    began = time.time()
    time.sleep(0.2)
    figures = {"ready": ready, "began": began, "ended": time.time(), "delay": delay}
    figures["threads"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"]
    return Result({"delay": str(delay)}, figures, True)


def raises(job):
    job.when_memory_allows(lambda: {}["no such key"])


def dies(job):
    """While it holds a permit."""
    job.when_memory_allows(lambda: os._exit(3))


def fits_only_alone(job):
    if job.at_once > 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return Result({"at once": str(job.at_once)}, {"at_once": job.at_once}, None)
