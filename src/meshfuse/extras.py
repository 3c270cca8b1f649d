"""Optional dependencies."""

import importlib.util


class MissingExtraError(ImportError):
    pass


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(
            f"this needs {' and '.join(missing)}: pip install 'meshfuse[{extra}]'"
        )
