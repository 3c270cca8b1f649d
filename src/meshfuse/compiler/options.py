"""The `mode` and `options` of `torch.compile`, divided between meshfuse and Inductor."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from meshfuse import internals
from meshfuse.compiler.table import PASSES
from meshfuse.passes.context import Settings

DISABLE, FORCE = "meshfuse.disable", "meshfuse.force"


def inductor_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options must be a dictionary, got {options!r}")
    return {key: value for key, value in (options or {}).items() if not key.startswith("meshfuse.")}


def read_options(
    mode: str | None, options: Mapping[str, Any] | None
) -> tuple[Settings, dict[str, Any]]:
    """Our settings and Inductor's configuration."""
    theirs = inductor_options(options)
    ours = {key: value for key, value in (options or {}).items() if key not in theirs}
    if unknown := sorted(ours.keys() - {DISABLE, FORCE}):
        raise ValueError(f"unknown option {unknown[0]!r}; ours are {DISABLE!r} and {FORCE!r}")
    disabled, force = ours.get(DISABLE, ()), ours.get(FORCE, False)
    if isinstance(disabled, str) or not isinstance(disabled, Sequence | Set):  # Hydra's lists too
        raise TypeError(f"{DISABLE!r} takes a list of rule names, got {disabled!r}")
    names = list(dict.fromkeys(each.name for each in PASSES if not each.required))
    for name in disabled:
        if name in [each.name for each in PASSES if each.required]:
            raise ValueError(f"{name!r} mends a fault of PyTorch's, so it cannot be disabled")
        if name not in names:
            raise ValueError(
                f"unknown rule {name!r} in {DISABLE!r}; the rules are {', '.join(names)}"
            )
    if not isinstance(force, bool):
        raise TypeError(f"{FORCE!r} takes True or False, got {force!r}")
    config = internals.inductor_config(mode, theirs)
    cuda_graphs = internals.inductor_flag(config, "triton.cudagraphs")
    return Settings(frozenset(disabled), force, cuda_graphs), config
