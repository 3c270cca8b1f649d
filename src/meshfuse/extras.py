"""Optional dependencies."""

import importlib.util
from importlib import metadata


class MissingExtraError(ModuleNotFoundError):
    pass


def _install_line(extra: str) -> str:
    """By name only where pip will find this project, and not ask an index for it."""
    if any(metadata.distributions(name="meshfuse")):
        return f"pip install 'meshfuse[{extra}]'"
    return f"pip install '.[{extra}]' in meshfuse's checkout"


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(f"this needs {', '.join(missing)}: {_install_line(extra)}")
