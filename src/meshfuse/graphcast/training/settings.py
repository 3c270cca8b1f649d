"""The TOML file that describes a training run. Its paths are relative to the file."""

from dataclasses import fields
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, ValidationInfo

from meshfuse.graphcast.config import Architecture, Task
from meshfuse.graphcast.data.accumulations import StatedWindow, parse_window
from meshfuse.graphcast.data.locations import matches
from meshfuse.graphcast.errors import InputError
from meshfuse.settings_files import RelativePath, read_toml


def _matches(patterns: list[str | Path], info: ValidationInfo) -> list[str | Path]:
    found = [place for pattern in patterns for place in matches(pattern, Path(info.context or ""))]
    if absent := [place for place in found if isinstance(place, Path) and not place.exists()]:
        raise ValueError(f"there is no file {str(absent[0])!r}")
    return found


def _moment(value: Any, on_a_date: time) -> Any:
    if isinstance(value, str):
        is_date = len(value) <= len("2000-01-01")
        value = date.fromisoformat(value) if is_date else datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
    if isinstance(value, date):
        return datetime.combine(value, on_a_date)
    raise ValueError(f"expected a date such as 2020-01-31, got {value!r}")


def _in_order(period: tuple[datetime, datetime]) -> tuple[datetime, datetime]:
    if period[0] > period[1]:
        raise ValueError(f"it ends at {period[1]}, before it begins at {period[0]}")
    return period


Files = Annotated[
    list[str | Path],  # a URL stays a string
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(_matches),
]
_Ends = tuple[
    Annotated[datetime, BeforeValidator(lambda value: _moment(value, time.min))],
    Annotated[datetime, BeforeValidator(lambda value: _moment(value, time(23, 59, 59)))],
]
Period = Annotated[_Ends, AfterValidator(_in_order)]
Count = Annotated[StrictInt, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NotNegative = Annotated[float, Field(ge=0, strict=True)]


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class DataSettings(_Table):
    files: Files
    period: Period | None = None
    resolution: Positive | None = None
    statistics: RelativePath | None = None
    precipitation_window: Annotated[StatedWindow, BeforeValidator(parse_window)] | None = None


class ValidationSettings(_Table):
    files: Files | None = None
    period: Period | None = None
    every: Count = 100
    samples: Count = 8

    @pydantic.model_validator(mode="after")
    def _names_its_data(self) -> Self:
        if self.files is None and self.period is None:
            raise ValueError("it needs files or a period")
        return self


class TrainingSettings(_Table):
    steps: Count
    batch_size: Annotated[Count, Field(le=4096)] = 1
    accumulate: Annotated[Count, Field(le=4096)] = 1
    rollout: Annotated[Count, Field(le=1024)] = 1
    learning_rate: Annotated[Positive, Field(le=1e6)] = 1e-3
    warmup_steps: Annotated[StrictInt, Field(ge=0)] = 0
    weight_decay: Annotated[NotNegative, Field(le=1e6)] = 0.1
    clip: Positive = 32.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)] = 0
    loss_weights: dict[str, NotNegative] = Field(default_factory=dict)
    save_every: Count = 100
    max_memory: Positive | None = None
    compile: bool | None = None
    graph_ranks: Count | None = None

    @pydantic.model_validator(mode="after")
    def _ends_its_warmup(self) -> Self:
        if self.warmup_steps > self.steps:
            raise ValueError(f"warmup_steps ({self.warmup_steps}) exceeds steps ({self.steps})")
        return self


class Settings(_Table):
    output: RelativePath
    checkpoint: RelativePath | None = None
    model: Architecture | None = None
    task: Task | None = None
    data: DataSettings
    training: TrainingSettings
    validation: ValidationSettings | None = None

    @pydantic.field_validator("model", "task", mode="before")
    @classmethod
    def _has_no_stray_flags(cls, table: Any) -> Any:
        for key, value in table.items() if isinstance(table, dict) else ():
            if isinstance(value, bool) and key != "multimesh":  # which would pass for 0 or 1
                raise ValueError(f"{key} cannot be {str(value).lower()}")
        return table

    @pydantic.model_validator(mode="after")
    def _has_one_model(self) -> Self:
        if self.checkpoint and (self.model or self.task):
            raise ValueError("a checkpoint brings its own [model] and [task]: leave them out")
        return self


_KEYS = {
    "": list(Settings.model_fields),
    "model": [field.name for field in fields(Architecture)],
    "task": [field.name for field in fields(Task)],
    "data": list(DataSettings.model_fields),
    "training": list(TrainingSettings.model_fields),
    "validation": list(ValidationSettings.model_fields),
}


def read_settings(path: Path) -> Settings:
    return read_toml(path, Settings, _KEYS, InputError)
