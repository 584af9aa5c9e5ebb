"""Format derived settings for the command line, as a table or as JSON."""

import json
from collections.abc import Iterable

from orchestrator.runs.records.training_inputs import DerivedSetting

HEADERS = ("Derived", "", "")


def as_json(derived: Iterable[DerivedSetting]) -> dict[str, dict[str, object]]:
    return {setting.key: {"value": setting.value, "why": setting.why} for setting in derived}


def as_rows(derived: Iterable[DerivedSetting]) -> list[tuple[str, str, str]]:
    """Returns each setting's key, value and reason. The value is written as a recipe would take it."""
    return [(setting.key, json.dumps(setting.value).removesuffix(".0"), setting.why) for setting in derived]
