"""The TOML file that describes a flow. Its paths are relative to the file."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from meshfuse.dg.errors import InputError
from meshfuse.dg.reference import MAX_ORDER
from meshfuse.dg.solver import DEFAULT_CFL
from meshfuse.settings_files import RelativePath, nearest, read_toml

MAX_PROBES = 1000
MOST_STEADY_STEPS = 1_000_000  # of a run that has no other end than its residual


def _as_whole(number: Any) -> Any:
    """TOML reads 1e5 as a float."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_typed(path: Any) -> Any:
    """An empty path would mean the case's own folder, and TOML reads a backslash and t as a tab."""
    if isinstance(path, str) and not path.strip():
        raise ValueError('the path is empty; for the folder of this file, write "."')
    if isinstance(path, str) and any(character < " " for character in path):
        raise ValueError(f"a backslash in {path!r} stands for a control character; write / instead")
    return path


Location = Annotated[RelativePath, BeforeValidator(_as_typed)]
Positive = Annotated[float, Field(gt=0)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_as_whole)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_as_whole)]
Vector = Annotated[list[float], Field(min_length=2, max_length=3)]
Kind = Literal["farfield", "wall", "outlet", "periodic", "interior"]
# The keys that a boundary of each type takes.
_KEYS = {
    "farfield": ("density", "velocity", "pressure"),
    "wall": (),
    "outlet": ("pressure",),
    "periodic": ("partner",),
    "interior": (),
}


class _Table(pydantic.BaseModel):
    # Strict, so that neither `true` nor "3" passes for a number.
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Gas(_Table):
    gamma: Annotated[float, Field(gt=1)] = 1.4


class Stream(_Table):
    density: Positive
    velocity: Vector
    pressure: Positive


class Boundary(_Table):
    """A far field or an outlet takes the values that it leaves out from the stream."""

    type: Kind
    density: Positive | None = None
    velocity: Vector | None = None
    pressure: Positive | None = None
    partner: str | None = None

    @pydantic.field_validator("type", mode="before")
    @classmethod
    def _is_known(cls, kind: Any) -> Any:
        if isinstance(kind, str) and kind not in _KEYS:
            raise ValueError(f"{kind!r} is no type of boundary; {nearest(kind, _KEYS, 'types')}")
        return kind

    @pydantic.model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        if others := sorted(self.model_fields_set - {"type", *_KEYS[self.type]}):
            raise ValueError(f'a boundary of type "{self.type}" takes no {others[0]}; remove it')
        if self.type == "periodic" and self.partner is None:
            raise ValueError('name the other side, as in { type = "periodic", partner = "right" }')
        return self


def _as_table(boundary: Any) -> Any:
    return {"type": boundary} if isinstance(boundary, str) else boundary


class CaseFile(_Table):
    mesh: Location
    order: Annotated[int, Field(ge=1, le=MAX_ORDER)]
    time: Annotated[float, Field(ge=0)] | None = None
    steps: Whole | None = None
    residual: Positive | None = None
    local_steps: bool | None = None
    cfl: Positive = DEFAULT_CFL
    initial: Location | None = None
    output: Location
    every: Count | None = None
    history_every: Count = 10
    gas: Gas = Gas()
    stream: Stream
    boundaries: dict[str, Annotated[Boundary, BeforeValidator(_as_table)]] = {}
    probes: Annotated[dict[str, Vector], Field(max_length=MAX_PROBES)] = {}

    @pydantic.model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.time is None and self.steps is None and self.residual is None:
            raise ValueError("nothing ends the run; give time, steps or residual")
        if self.local_steps and self.time is not None:
            raise ValueError("local steps follow no true time; give steps in place of time")
        if self.local_steps is None:
            self.local_steps = self.residual is not None and self.time is None
        if self.time is None and self.steps is None:
            self.steps = MOST_STEADY_STEPS
        return self

    @property
    def label(self) -> str:
        """What makes the problem, beside the mesh, the order and the gas."""
        problem = self.model_dump(
            include={"stream", "boundaries", "local_steps"}, exclude_none=True
        )
        return json.dumps(problem, sort_keys=True)


def read_case(path: Path, **options: Any) -> CaseFile:
    """The `options` that are not None replace the file's keys. Either end replaces both."""
    given = {key: value for key, value in options.items() if value is not None}
    given = {key: own.absolute() if isinstance(own, Path) else own for key, own in given.items()}
    if "time" in given:
        given.setdefault("steps", None)
    tables: dict[str, type[_Table]] = {
        "": CaseFile,
        "gas": Gas,
        "stream": Stream,
        "boundaries": Boundary,
    }
    keys = {name: list(table.model_fields) for name, table in tables.items()}
    case = read_toml(path, CaseFile, keys, InputError, given)
    if "steps" in given and "time" not in given:
        case.time = None  # only now, so that a file with a time does not turn to local steps
    return case
