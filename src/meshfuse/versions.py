"""Which PyTorch and Triton have been tested, and the error when a private name is gone."""

import functools
import inspect
import re
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

# The oldest and the newest release. `make test-oldest` and `make test-newest` install them.
TESTED = {"torch": ((2, 11), (2, 16)), "triton": ((3, 6), (3, 9))}
_TITLES = {"torch": "PyTorch", "triton": "Triton"}


class IncompatibleVersionError(RuntimeError):
    """The installed PyTorch lacks a private name that meshfuse uses."""


def is_tested(package: str, version: str) -> bool:
    """Patch releases and builds, such as "2.16.1+cu130", count as their minor release."""
    oldest, newest = TESTED[package]
    return oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest


def _advice(package: str) -> str:
    (major, minor), (last_major, last_minor) = TESTED[package]
    return (
        f"meshfuse is tested with {_TITLES[package]} {major}.{minor} to {last_major}.{last_minor}; "
        f"to get that: pip install '{package}>={major}.{minor},<{last_major}.{last_minor + 1}'"
    )


def why_untested(package: str, version: str) -> str | None:
    if is_tested(package, version):
        return None
    return f"{_TITLES[package]} {version} is untested. {_advice(package)}"


def _missing_name(error: ImportError | AttributeError) -> str | None:
    """The name in PyTorch that `internals` looked for, or None for any other error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A module's or a class's own `__getattr__` may raise the error for its caller.
    lookups = [frame for frame in frames if frame.f_code.co_name != "__getattr__"]
    if not lookups[-1].f_globals.get("__name__", "").startswith("meshfuse.internals."):
        return None
    if isinstance(error, ImportError):
        imported = re.match(r"cannot import name '(\w+)'", error.msg)
        name = f"{error.name}.{imported[1]}" if imported else str(error.name)
    elif isinstance(error.obj, ModuleType):
        name = f"{error.obj.__name__}.{error.name}"
    else:
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        name = f"{owner.__module__}.{owner.__name__}.{error.name}"
    return name if name.startswith("torch.") else None


def raise_if_name_is_gone(error: ImportError | AttributeError) -> None:
    if name := _missing_name(error):
        raise IncompatibleVersionError(
            f"PyTorch {torch.__version__} has no {name}, which meshfuse needs. {_advice('torch')}"
        ) from error


def _explaining(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (ImportError, AttributeError) as error:
            raise_if_name_is_gone(error)
            raise

    # Dynamo counts recompilations for each code object, so the wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def explain_missing_names(module: ModuleType) -> None:
    """Have each function of `module` raise `IncompatibleVersionError` for a name that is gone.

    A name is missed only when it is used, so a release that drops one breaks only what needs it.
    """
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__.startswith(module.__name__) and not name.startswith("_"):
            setattr(module, name, _explaining(function))
