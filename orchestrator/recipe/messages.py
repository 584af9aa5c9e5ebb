"""Turn the schema's validation errors into sentences that name the key and the fix."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.messages.errors import did_you_mean
from orchestrator.recipe.keys import all_keys
from orchestrator.recipe.objective_settings import Reward
from orchestrator.recipe.rules import KeyPath, Problem
from orchestrator.recipe.schema import DataSource, OwnHost
from orchestrator.recipe.values import Section

# This maps the names that other trainers use to the recipe's keys.
_KNOWN_AS = {
    "lr": "train.learning_rate",
    "max_steps": "train.steps",
    "num_epochs": "train.epochs",
    "num_train_epochs": "train.epochs",
    "gradient_checkpointing": "train.activation_checkpointing",
    "max_length": "data.seq_len",
    "save_steps": "checkpoint.every_steps",
    "base_model": "model",
    "dataset": "data.path",
    "r": "lora.rank",
    "rope_scaling": "extend_context",
    "num_generations": "grpo.samples",
    "max_completion_length": "grpo.max_new_tokens",
    "reward_funcs": "grpo.reward",
    "betas": "train.adam_beta1",
}
_ENTRIES: dict[str, type[Section]] = {"data.mix": DataSource, "compute.hosts": OwnHost, "grpo.reward": Reward}
# This is keyed by the first word of pydantic's type of error.
_MUST_BE = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "tuple": "a list",
    "dict": "a mapping",
    "model": "a section with settings under it",
}


def explain(error: ValidationError, settings: dict[str, Any]) -> Iterator[Problem]:
    """Yields the path and a message for each key that failed validation."""
    by_key: dict[KeyPath, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key_of(detail, settings), []).append(detail)
    for path, details in by_key.items():
        dotted, first = ".".join(str(part)[:80] for part in path if isinstance(part, str)), details[0]
        if first["type"] == "extra_forbidden":
            yield path, f"{dotted} is not a setting.{_suggest_key(dotted)}"
        elif first["type"] == "missing":
            yield path, f"{dotted} is missing."
        else:
            wanted = "; or ".join(dict.fromkeys(map(_requirement, details)))
            # The value is not shown under these keys, since it may well be a secret.
            given = "" if path[:1] in (("secrets",), ("env",), ("notify",)) else f", not {first['input']!r:.80}"
            yield path, f"{dotted} {wanted}{given}.{_suggest_value(details)}"


def _key_of(detail: ErrorDetails, settings: Any) -> KeyPath:
    """Returns the path of the key in error, without the names of a union's members that pydantic appends to it."""
    if detail["type"] == "missing":
        return detail["loc"]
    path: list[str | int] = []
    for part in detail["loc"]:
        if not (
            part in settings if isinstance(settings, dict) else isinstance(settings, list) and isinstance(part, int)
        ):
            break
        path.append(part)
        settings = settings[part]
    return tuple(path)


def _requirement(detail: ErrorDetails) -> str:
    """Returns what the value must be, as the rest of a sentence that begins with its key."""
    if detail["type"] == "string_too_short":
        return "must be some text"
    if kind := _MUST_BE.get(detail["type"].split("_")[0]):
        return f"must be {kind}"
    return detail["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _suggest_key(dotted: str) -> str:
    parent, _, leaf = dotted.rpartition(".")
    if entry := _ENTRIES.get(parent):
        known = entry.model_fields
        return did_you_mean(leaf, known) or f" An entry takes: {', '.join(known)}."
    keys = all_keys()
    elsewhere = [key for key in keys if key.rpartition(".")[2] == leaf]
    if other := _KNOWN_AS.get(leaf) or next(iter(elsewhere), None):
        return f" Did you mean {other}?"
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == parent]
    return did_you_mean(leaf, siblings) or f" The settings here are: {', '.join(siblings)}."


def _suggest_value(details: list[ErrorDetails]) -> str:
    for detail in details:
        if detail["type"] == "literal_error" and isinstance(detail["input"], str):
            return did_you_mean(detail["input"][:80], detail["ctx"]["expected"].split("'")[1::2])
    return ""
