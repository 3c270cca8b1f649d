"""A pytest plugin that runs a suite of arraycontext, meshmode or grudge on our context alone.

PYTHONPATH=tests pytest -p support.arraycontext.upstream_suite PACKAGE/test/test_arraycontext.py
"""

import os

from arraycontext.pytest import PytestArrayContextFactory, register_pytest_array_context_factory

from meshfuse.arraycontext import TorchArrayContext


class Factory(PytestArrayContextFactory):
    def __call__(self):
        return TorchArrayContext()

    def __str__(self):
        return "<TorchArrayContext>"


register_pytest_array_context_factory("meshfuse", Factory)
os.environ["ARRAYCONTEXT_TEST"] = "meshfuse"
