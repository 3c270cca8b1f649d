"""Settings files: TOML that pydantic checks, with each mistake named by its key."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

MAX_BYTES = 1 << 20

Model = TypeVar("Model", bound=pydantic.BaseModel)


def _beside_settings(path: Path, info: pydantic.ValidationInfo) -> Path:
    return Path(info.context or "") / os.path.expanduser(path)


# A path that is relative to the settings file.
RelativePath = Annotated[Path, pydantic.Strict(False), pydantic.AfterValidator(_beside_settings)]


def nearest(word: str, known: Iterable[str], plural: str) -> str:
    """A hint for an unknown word: the known one that is most like it, or else all of them."""
    by_folded = {name.casefold(): name for name in known}
    if near := difflib.get_close_matches(word.casefold(), by_folded, 1):
        return f"did you mean {by_folded[near[0]]}?"
    return f"the {plural} are {', '.join(by_folded.values())}" if by_folded else "there are none"


def _describe(error: Any, keys: Mapping[str, list[str]]) -> str:
    path = [str(part) for part in error["loc"]]
    where = ".".join(path)
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        known = keys.get(path[0] if len(path) > 1 else "", [])
        return f"{where} is not a setting; {nearest(path[-1], known, 'keys')}"
    if error["type"] == "missing":
        return f"{where} is missing"
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}".removeprefix(": ")
    return f"{where}: {error['msg'].lower()}, got {error['input']!r:.60}"


def read_toml(
    path: Path,
    model: type[Model],
    keys: Mapping[str, list[str]],
    refusal: type[Exception],
    replaced: Mapping[str, Any] | None = None,
) -> Model:
    """The file as a `model`, with the `replaced` keys in place of its own.

    `keys` lists those of each table, and under "" those of the top level, for the hints.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise refusal(f"{str(path)!r} is past the limit of 1 MiB for settings")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return model.model_validate({**document, **(replaced or {})}, context=path.parent)
    except OSError as error:
        raise refusal(f"cannot read {str(path)!r}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise refusal(f"{str(path)!r} is not TOML in UTF-8: {error}") from error
    except pydantic.ValidationError as error:
        problems = "".join(f"\n  {_describe(problem, keys)}" for problem in error.errors())
        raise refusal(f"in {str(path)!r}:{problems}") from None
