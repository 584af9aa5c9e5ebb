"""The values that a sweep may give one recipe key: a list or a range."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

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
