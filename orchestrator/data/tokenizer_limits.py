"""Limits on a tokenizer.json, whose steps can each repeat their input and so double it any number of times."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from orchestrator.messages.errors import InputError

MAX_DEFINITION_BYTES = 200_000_000  # Gemma's has 33 MB.
MAX_OTHER_FILE_BYTES = 20_000_000
MAX_TOKEN_ID = 10_000_000
MAX_GROWTH = 1000  # Of a text, through all the steps of one kind.
MAX_STEPS = 1000
_BYTES_PER_CHARACTER = 4


class _Steps(BaseModel):
    """The parts of the file that are programs. Its vocabulary is passed over without being made into objects."""

    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


def check_steps(definition: bytes, name: str) -> None:
    """Call this before loading the tokenizer, which already normalizes its added tokens."""
    try:
        parts = _Steps.model_validate_json(definition)
    except ValidationError as error:
        cause = error.errors(include_input=False)[0]["msg"]
        raise InputError(f"Cannot load the tokenizer of {name}: {cause}. Copy its files again.") from None
    for kind, part in parts:
        steps, growth = flattened(part), 1
        for step in steps[:MAX_STEPS]:
            growth *= _growth(step)
        if growth > MAX_GROWTH or len(steps) > MAX_STEPS:
            raise InputError(
                f"The {kind} in the tokenizer.json of {name} has over {MAX_STEPS:,} steps, or can make a text over "
                f"{MAX_GROWTH:,} times as long, which is the limit. Name another tokenizer with --set tokenizer=ID."
            )


@contextmanager
def named_failures(name: str) -> Iterator[None]:
    """The library gives up on a regular expression after 10 million retries, with a panic that is no Exception."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise InputError(
            f"The tokenizer of {name} cannot tokenize this data: {error!s:.200}. Name another with --set tokenizer=ID."
        ) from None


def flattened(part: Any) -> list[dict[str, Any]]:
    if not isinstance(part, dict):
        return []
    lists = (part.get(key) for key in ("normalizers", "pretokenizers", "processors", "decoders"))
    return [part, *(step for each in lists if isinstance(each, list) for inner in each for step in flattened(inner))]


def _growth(step: dict[str, Any]) -> int:
    """Returns how many times as long the step can make a text. The library tells steps apart by their keys too."""
    if isinstance(content := step.get("content"), str) and isinstance(pattern := step.get("pattern"), dict):
        if isinstance(literal := pattern.get("String"), str) and literal:
            return max(1, -(-len(content) // len(literal)))
        return max(1, len(content)) + _can_match_nothing(pattern)
    if isinstance(prefix := step.get("prepend"), str):
        return 1 + len(prefix)
    if isinstance(pieces := step.get("single"), list):
        special = step.get("special_tokens")
        ids = (
            (each.get("ids") for each in special.values() if isinstance(each, dict))
            if isinstance(special, dict)
            else ()
        )
        return max(1, len(pieces)) * max([1, *(len(each) for each in ids if isinstance(each, list))])
    return {"ByteLevel": _BYTES_PER_CHARACTER, "Metaspace": 2}.get(str(step.get("type")), 1)


def _can_match_nothing(pattern: dict[str, Any]) -> bool:
    """Such a pattern inserts its replacement between all characters. This errs towards True."""
    return any(mark in str(pattern.get("Regex") or "*") for mark in ("*", "?", "{0", "{,", "|", "\\b", "\\B", "()"))
