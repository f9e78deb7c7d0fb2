"""The base class of all settings, and the options that several commands share.

A field of a settings class is at once a flag, a TOML key and a keyword argument.
"""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from cyclopts import Parameter
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from tulkur.cgroups import count_available_cores as count_available_cores
from tulkur.errors import TulkurError

Finite = Annotated[float, Field(allow_inf_nan=False)]
PositiveFinite = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Preset = Literal["tiny", "small", "base", "big"]  # here, so that --help needs no NumPy
Precision = Literal["auto", "int8", "float32", "float16", "bfloat16"]
MULTIPLE_VALUES = Parameter(consume_multiple=True)  # a flag that takes all the values after it
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
MAX_QUOTED_LENGTH = 60


class Settings(BaseModel):
    """Immutable, validated options. The docstring under a field is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    HELP_GROUP: ClassVar[str]
    """The --help heading for the fields that a class declares. Default: from the class name."""
    HELP_NOTES: ClassVar[dict[str, str]] = {}
    """Sentences to append to the help text of inherited fields, by field name."""
    HAS_FLAGS: ClassVar[bool] = True
    """Whether the fields are flags. If not, error messages name them as they are."""

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            check_option_names(options, type(self))
            raise TulkurError(describe_validation_error(error, type(self))) from None

    def replace(self, **options: Any) -> Self:
        """Return a validated copy with `options` changed."""
        if not options:
            return self
        explicit_options = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**explicit_options | options)

    @classmethod
    def format_option(cls, name: str) -> str:
        """Return the flag of the field `name`, as error messages are written."""
        if not cls.HAS_FLAGS or name not in cls.model_fields:
            return name
        for item in cls.model_fields[name].metadata:
            if isinstance(item, Parameter) and item.name:
                return next(iter(item.name))
        return "--" + name.replace("_", "-")


def check_option_names(names: Iterable[str], *settings_classes: type[Settings]) -> None:
    """Raise `TulkurError`, suggesting the closest field, if no class has one of `names`."""
    classes_by_name = {name: cls for cls in settings_classes for name in cls.model_fields}
    for name in names:
        if name in classes_by_name:
            continue
        message = f"no such option {name!r}"
        if closest_name := find_closest_name(name, classes_by_name):
            message += (
                f"; did you mean {classes_by_name[closest_name].format_option(closest_name)}?"
            )
        raise TulkurError(message) from None


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `name` most likely misspells, or None if none is close."""
    matches = difflib.get_close_matches(name[:MAX_QUOTED_LENGTH].lower(), list(candidates), n=1)
    return matches[0] if matches else None


def describe_validation_error(
    error: ValidationError, settings_class: type[Settings] | None = None
) -> str:
    """Return one line that names each invalid field and says what was expected.

    With `settings_class`, fields are named by their flags and invalid values are quoted. Without
    it, values are left out, since they may be a request's text or a large part of a file.
    """
    descriptions = []
    for details in error.errors():
        location = list(map(str, details["loc"]))
        reason = _describe_reason(details)
        if settings_class and location:
            location[0] = settings_class.format_option(location[0])
            if settings_class.HAS_FLAGS:
                del location[1:]  # list indices and union members
            if reason.startswith("expected"):
                reason += f", got {details['input']!r:.{MAX_QUOTED_LENGTH}}"
        descriptions.append(f"{'.'.join(location)}: {reason}" if location else reason)
    return "; ".join(dict.fromkeys(descriptions))


def _describe_reason(details: Mapping[str, Any]) -> str:
    """Reword one of pydantic's error messages."""
    if details["type"] == "extra_forbidden":
        return "there is no such option"
    if details["type"] == "dict_type":
        return "expected keys with values"
    reason = details["msg"].removeprefix("Value error, ").partition(", unable to")[0]
    reason = re.sub(r"^Input should be (?=greater|less)", "expected a value ", reason)
    reason = re.sub(r"^Input should be ", "expected ", reason)
    return re.sub(r"^\w+ should have (.*?)(?: after validation.*)?$", r"expected \1", reason)


def parse_duration(duration: str | float) -> float:
    """Return the seconds in `90s`, `30m`, `1h30m`, `2d`, or a plain number of seconds."""
    text = str(duration).lower().replace(" ", "")
    parts = re.findall(r"(?<!\d)(\d++(?:\.\d++)?)(s|min|m|h|d|$)", text)
    seconds = sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in parts)
    if "".join(map("".join, parts)) != text or not seconds:
        raise ValueError(f"{duration} is not a duration such as 90s, 30m or 1h30m")
    return seconds


def _validate_duration(duration: str | float) -> str:
    parse_duration(duration)
    return str(duration)


def _convert_path(name: Any) -> Any:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


Name = Annotated[str, BeforeValidator(_convert_path)]
"""A string that is often a path, such as a model name. Python callers may pass a `Path`."""
Duration = Annotated[str, BeforeValidator(_validate_duration)]


def _wrap_path(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


CorpusList = Annotated[list[Name | list[Name]] | None, BeforeValidator(_wrap_path), MULTIPLE_VALUES]
"""The files of corpora. Python callers may also pass one path, or a corpus's sides as a pair."""


def list_corpus_files(corpora: CorpusList) -> list[Path]:
    """Return the paths of all files in `corpora`."""
    return [Path(name) for corpus in corpora or () for name in _wrap_path(corpus)]


class ThreadSettings(Settings):
    """The size of the CPU thread pool."""

    HELP_GROUP = "Hardware"

    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Number of CPU threads. Default: one per core."""


class DeviceSettings(ThreadSettings):
    """The hardware that neural models run on."""

    HELP_GROUP = "Hardware"

    device: str = "auto"
    """Device to run on: cpu, cuda or another PyTorch device. auto uses a CUDA GPU if possible."""


class InferenceSettings(DeviceSettings):
    """The hardware and the data type of inference."""

    HELP_GROUP = "Model"

    precision: Precision = "auto"
    """auto is float16 on a GPU with Triton, int8 on a CPU with fast integer GEMM, else float32."""


class BudgetSettings(Settings):
    """How long a model is trained."""

    HELP_GROUP = "Run"

    time: Duration | None = None
    """Training budget as a duration, such as 30m or 2h."""
    updates: PositiveInt | None = None
    """Training budget as a number of updates. Unlike --time, it gives reproducible results."""

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.time and self.updates:
            raise ValueError("give --time or --updates, not both")
        return self


class OverwriteSettings(Settings):
    """What happens to an earlier run in the output directory."""

    HELP_GROUP = "Run"

    overwrite: bool = False
    """Replace the run in the output directory. Its results stay until the new ones are complete."""


class SeedSettings(Settings):
    """The seed of all random choices."""

    HELP_GROUP = "Run"

    seed: NonNegativeInt = 1
    """Random seed."""
