"""The types of the values in a recipe, which accept them as people type them."""

import math
import re
from datetime import datetime
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

MAX_NAME_LENGTH = 80
NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9_-])?")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_GPU = re.compile(r"([A-Za-z0-9][\w .-]*?)\s*(?::\s*([1-9]\d{0,3}))?")
# Few characters are allowed, since ssh may put the user and the host into a shell command, such as a ProxyCommand.
_ADDRESS = re.compile(r"(?:ssh://)?((?:\w[\w.+@-]*@)?(?:\w[\w.-]*|\[[0-9A-Fa-f:.]+\]))(?::([1-9]\d{0,4}))?", re.ASCII)
_DURATION_PART = re.compile(
    r"(?<!\d)(\d++(?:\.\d++)?)\s*+(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
)
_TOKEN_COUNT = re.compile(r"(\d{1,16}(?:\.\d{1,16})?) ?([kKmMbBtT])")
_TOKEN_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}


Metric = Literal["exact", "contains", "number"]


class Section(BaseModel):
    """A part of a recipe. Each field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


def check_name(name: str) -> str:
    """Returns a run's name, or raises ValueError. It must suit a folder in the store and on three operating systems."""
    if not NAME.fullmatch(name) or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"must be up to {MAX_NAME_LENGTH} letters, digits, '.', '_' or '-', "
            "start with a letter or digit and not end with '.'"
        )
    return name


class GpuRequest(NamedTuple):
    gpu: str
    count_per_node: int | None


def parse_gpu(text: str) -> GpuRequest:
    match = _GPU.fullmatch(text.strip()) if len(text) <= 300 else None
    if not match:
        raise ValueError("must be a GPU name with an optional count, like L40S or A100-80GB:4")
    return GpuRequest(match[1], int(match[2]) if match[2] else None)


def parse_address(text: str) -> tuple[str, str | None]:
    """Splits an SSH address into `USER@HOST` and the port, if it has one."""
    if len(text) > 300 or not (match := _ADDRESS.fullmatch(text.strip())):
        raise ValueError("must be HOST, USER@HOST or USER@HOST:PORT. Other options belong in ~/.ssh/config")
    return match[1], match[2]


def parse_duration_s(text: str) -> float | None:
    """Returns the seconds in a duration like `1d12h`, or None for any other text."""
    lowered = text.strip().lower()
    spans = _DURATION_PART.findall(lowered)
    if spans and not _DURATION_PART.sub("", lowered).strip():
        return sum(float(number) * _UNIT_S[unit[0]] for number, unit in spans)
    return None


def deadline_time(text: str, launched_at: float) -> float:
    """Returns the deadline in seconds since the epoch. A duration counts from the launch."""
    if (seconds := parse_duration_s(text)) is not None:
        return launched_at + seconds
    try:
        # A bare date is refused, since it could mean the start or the end of that day.
        if ":" in text:
            return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError:
        pass
    raise ValueError("must be a duration with a unit, like 36h or 1d12h, or a time, like 2027-03-01T09:00Z")


def _checked_address(text: str) -> str:
    return ":".join(filter(None, parse_address(text)))


def _checked_gpu(text: str) -> str:
    parse_gpu(text)
    return text


def _checked_deadline(text: str) -> str:
    deadline_time(text, 0)
    return text


def _checked_variable(name: str) -> str:
    if not _VARIABLE.fullmatch(name):
        raise ValueError("must be the name of an environment variable, like HF_TOKEN, and not its value")
    return name


def _split_commas(value: object) -> object:
    """Splits a string at its commas, so that `gpus: L40S` and `--set compute.providers=runpod,aws` mean lists."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _parse_columns(value: object) -> object:
    """Reads `none` as no columns, and otherwise as `_split_commas` does."""
    return () if str(value).strip().lower() in ("none", "false") else _split_commas(value)


def _parse_scientific(value: object) -> object:
    """Accepts scientific notation for a whole number, so that `steps: 1e4` means 10000."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return float(value)
    return value


def _parse_token_count(value: object) -> object:
    """Accepts a unit after a number of tokens, so that `10B` means ten billion."""
    if isinstance(value, str) and (match := _TOKEN_COUNT.fullmatch(value.strip())):
        return round(Fraction(match[1]) * _TOKEN_UNITS[match[2].lower()])
    return _parse_scientific(value)


def _checked_spans(spans: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    is_ordered = all(
        after < next_after < next_last < last for (after, last), (next_after, next_last) in pairwise(spans)
    )
    if not (is_ordered and all(after < last for after, last in spans)):
        raise ValueError("must be pairs of steps like [[800, 1000], [900, 950]], each inside the one before")
    return spans


def _parse_digit(value: object) -> object:
    """Converts a one-digit string to an int, which pydantic does not do for a `Literal` of numbers."""
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]", value) else value


def _strip_dollar_sign(value: object) -> object:
    return value.removeprefix("$") if isinstance(value, str) else value


def _lowercase(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


Digit = BeforeValidator(_parse_digit)
CommaSeparated = BeforeValidator(_split_commas)
Lowercased = BeforeValidator(_lowercase)
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Columns = Annotated[tuple[Text, ...], BeforeValidator(_parse_columns)]
Name = Annotated[str, AfterValidator(check_name)]
Variable = Annotated[str, AfterValidator(_checked_variable)]
Gpu = Annotated[str, AfterValidator(_checked_gpu)]
Deadline = Annotated[str, AfterValidator(_checked_deadline)]
Address = Annotated[str, AfterValidator(_checked_address)]
Count = Annotated[int, Field(gt=0, le=10**9), BeforeValidator(_parse_scientific)]
Natural = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_parse_scientific)]
Tokens = Annotated[
    int, Field(gt=0, le=10**16, json_schema_extra={"units": "kKmMbBtT"}), BeforeValidator(_parse_token_count)
]
Spans = Annotated[tuple[tuple[Count, Count], ...], Field(max_length=1000), AfterValidator(_checked_spans)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Usd = Annotated[float, Field(gt=0), BeforeValidator(_strip_dollar_sign)]
Rate = Annotated[float, Field(ge=0), BeforeValidator(_strip_dollar_sign)]  # This is a price in dollars, which may be 0.


RUN_PREFIX = "run:"  # A location that begins with this names the result of another run.


def parse_run_location(location: str | None) -> tuple[str, int | None] | None:
    """Returns the run and the step of `run:NAME[@STEP]`, or None for any other location.

    Raises ValueError if the location has the prefix but is malformed.
    """
    if not (location and location.startswith(RUN_PREFIX)):
        return None
    name, at, step = location.removeprefix(RUN_PREFIX).strip().partition("@")
    check_name(name)
    if at and not (step.isascii() and step.isdecimal() and len(step) < 16):
        raise ValueError("must have a step's number after @")
    return name, int(step) if at else None


_CHOICES_HELP = "must be a list of values, like [8, 16], or a range, like {min: 1e-5, max: 1e-3, log: true}"


class Range(BaseModel):
    """A range of numbers from which a sweep draws values. With `log`, it draws on a logarithmic scale."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    min: float
    max: float
    log: bool = False


def _parse_choices(value: Any) -> Any:
    """Parses a list or a range. Deciding here which it is gives a mistake one message, where a union would give two."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if isinstance(value, list | tuple) and value:
        return tuple(map(_choice_as_text, value))
    try:
        span = Range.model_validate(value)
    except ValidationError:
        raise ValueError(_CHOICES_HELP) from None
    if not 0 < span.max - span.min < math.inf or (span.log and span.min <= 0):
        raise ValueError("must have min below max, and above 0 with log")
    return span


def _choice_as_text(value: Any) -> Any:
    """Returns one value of a list as text, as `--set` would give it.

    An inner list is the value of a key that takes one.
    """
    if isinstance(value, dict):
        raise ValueError(_CHOICES_HELP)
    return tuple(map(str, value)) if isinstance(value, list | tuple) else "null" if value is None else str(value)


# These are the values that a sweep may give one recipe key.
Choices = Annotated[tuple[str | tuple[str, ...], ...] | Range, BeforeValidator(_parse_choices)]
