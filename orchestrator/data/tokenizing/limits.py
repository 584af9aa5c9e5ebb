"""Limits on a tokenizer.json, which comes from a stranger.

Each step of its pipeline can repeat its input, so a small file could double a text any number of times.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from orchestrator.messages.errors import InputError

MAX_DEFINITION_BYTES = 200_000_000  # Gemma's tokenizer.json has 33 MB.
MAX_OTHER_FILE_BYTES = 20_000_000
MAX_TOKEN_ID = 10_000_000
MAX_GROWTH = 1000  # All the steps of one component together may make a text this many times as long.
MAX_STEPS = 1000
_BYTES_PER_CHARACTER = 4


class _Steps(BaseModel):
    """The components of a tokenizer.json that transform text. The vocabulary is skipped without being loaded."""

    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


def check_steps(definition: bytes, name: str) -> None:
    """Raises InputError if a component has too many steps, or can make a text too long.

    Call this before loading the tokenizer, since loading already runs the normalizer on the added tokens.
    """
    try:
        components = _Steps.model_validate_json(definition)
    except ValidationError as error:
        cause = error.errors(include_input=False)[0]["msg"]
        raise InputError(f"Cannot load the tokenizer of {name}: {cause}. Copy its files again.") from None
    for kind, component in components:
        steps, growth = flatten_steps(component), 1
        for step in steps[:MAX_STEPS]:
            growth *= _growth(step)
        if growth > MAX_GROWTH or len(steps) > MAX_STEPS:
            raise InputError(
                f"The {kind} in the tokenizer.json of {name} has over {MAX_STEPS:,} steps, or can make a text over "
                f"{MAX_GROWTH:,} times as long, which is the limit. Name another tokenizer with --set tokenizer=ID."
            )


@contextmanager
def panics_as_errors(name: str) -> Iterator[None]:
    """Turns a panic of the `tokenizers` library into an InputError that names the tokenizer.

    The library gives up on a regular expression after 10 million retries, with a panic that `except Exception` misses.
    """
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise InputError(
            f"The tokenizer of {name} cannot tokenize this data: {error!s:.200}. Name another with --set tokenizer=ID."
        ) from None


def flatten_steps(component: Any) -> list[dict[str, Any]]:
    """Returns a component's definition, followed by all the steps that are nested in it."""
    if not isinstance(component, dict):
        return []
    lists = (component.get(key) for key in ("normalizers", "pretokenizers", "processors", "decoders"))
    return [
        component,
        *(step for nested in lists if isinstance(nested, list) for inner in nested for step in flatten_steps(inner)),
    ]


def _growth(step: dict[str, Any]) -> int:
    """Returns how many times as long the step can make a text.

    The step's keys are looked at, and not only its `type`, since the library recognises a step by its keys too.
    """
    if isinstance(content := step.get("content"), str) and isinstance(pattern := step.get("pattern"), dict):
        if isinstance(literal := pattern.get("String"), str) and literal:
            return max(1, -(-len(content) // len(literal)))
        return max(1, len(content)) + _can_match_nothing(pattern)
    if isinstance(prefix := step.get("prepend"), str):
        return 1 + len(prefix)
    if isinstance(pieces := step.get("single"), list):
        special = step.get("special_tokens")
        ids = (
            (token.get("ids") for token in special.values() if isinstance(token, dict))
            if isinstance(special, dict)
            else ()
        )
        return max(1, len(pieces)) * max([1, *(len(token_ids) for token_ids in ids if isinstance(token_ids, list))])
    return {"ByteLevel": _BYTES_PER_CHARACTER, "Metaspace": 2}.get(str(step.get("type")), 1)


def _can_match_nothing(pattern: dict[str, Any]) -> bool:
    """Returns whether the pattern may match an empty text, and errs towards True.

    Such a pattern inserts its replacement between all characters.
    """
    return any(mark in str(pattern.get("Regex") or "*") for mark in ("*", "?", "{0", "{,", "|", "\\b", "\\B", "()"))
