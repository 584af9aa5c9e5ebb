"""Derived values as the command line shows them."""

import json
from collections.abc import Iterable

from orchestrator.runs.records.training_inputs import Derived

HEADERS = ("Derived", "", "")


def as_json(derived: Iterable[Derived]) -> dict[str, dict[str, object]]:
    return {each.key: {"value": each.value, "why": each.why} for each in derived}


def as_rows(derived: Iterable[Derived]) -> list[tuple[str, str, str]]:
    """Each value is spelt as a recipe takes it."""
    return [(each.key, json.dumps(each.value).removesuffix(".0"), each.why) for each in derived]
