"""Real ranks on loopback, forked from one process that has done the imports."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
# The later ones are imported only as a command runs, which would take each rank a second.
_CONTEXT.set_forkserver_preload(
    [
        *("pytest", "torch._dynamo", "meshfuse.cli.app", "meshfuse.dg.flows", "meshfuse.dg.series"),
        *("meshfuse.graphcast.forecast", "meshfuse.graphcast.training.run", "functorch.compile"),
        *("networkx", "pymbolic", "pymetis", "netCDF4", "cfgrib.xarray_plugin"),
    ]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _enter(environment, log, function, arguments):
    gc.freeze()  # or the first collection would touch, and so copy, all that was imported
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    function(*arguments)


def command(*arguments):
    from meshfuse.cli.app import app

    sys.argv[1:] = map(str, arguments)
    app()


class Job:
    """`function(*arguments)` on each rank, with torchrun's variables but no launcher."""

    def __init__(self, size, function, *arguments, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        shared = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        shared |= {"WORLD_SIZE": str(size), "MASTER_PORT": str(free_port()), **environment}
        shared |= {"MASTER_ADDR": "127.0.0.1"}
        self.ranks = [
            _CONTEXT.Process(
                target=_enter, args=(shared | {"RANK": str(rank)}, self._log, function, arguments)
            )
            for rank in range(size)
        ]
        for process in self.ranks:
            process.start()

    def finish(self, seconds=600):
        """Each rank's exit status, None if it had to be killed; and what all have printed."""
        deadline = time.monotonic() + seconds
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in self.ranks]
        for process in self.ranks:
            process.kill()
        with self._folder:
            return statuses, self._log.read_text()


def on_ranks(size, function, *arguments, **environment):
    statuses, output = Job(size, function, *arguments, **environment).finish()
    assert statuses == [0] * size, output
    return output
