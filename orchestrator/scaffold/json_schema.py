"""The recipe's JSON Schema, widened from what a recipe holds to what people may type for it.

An editor parses YAML before it checks it. So `2e-4` may arrive as text, a revision as a number and the region
`NO` as false, while orch reads them all as they were meant.
"""

import re
from typing import Any

from orchestrator.recipe.objective_settings import Reward
from orchestrator.recipe.schema import Recipe

Schema = dict[str, Any]

# A number may also arrive as a string that matches these patterns.
_NUMBER_PATTERNS = {
    "integer": r"^\+?[\d_]+(\.0*)?$|^\d+(\.\d+)?[eE]\+?\d{1,2}$",
    "number": r"^\+?([\d_]+\.?\d*|\.\d+)([eE][-+]?\d+)?$",
}
_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "y", "n", "t", "f", "1", "0")
_NULL = {"type": "null"}  # A key with no value means its default.
_DOCUMENTATION_KEYS = ("description", "default")


def recipe_schema() -> Schema:
    exact = Recipe.model_json_schema()
    schema = _section(exact, exact.get("$defs", {}))
    del schema["required"]  # Only `name` is required, and it defaults to the file's name.
    schema["anyOf"] = [{"required": ["model", "data"]}, {"required": ["command"]}]
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "orch recipe", **schema}


def _section(exact: Schema, sections: Schema) -> Schema:
    """Returns the widened schema of a section. `exact` is pydantic's schema, and `sections` its `$defs`."""
    required = exact.get("required", [])
    properties = {}
    for key, setting in exact["properties"].items():
        forms = _forms(setting, sections) + ([_NULL] if key not in required or key == "name" else [])
        if key.endswith("_usd"):
            forms.append({"type": "string", "pattern": r"^\$\d+\.?\d*$"})
        documentation = {
            word: setting[word] for word in _DOCUMENTATION_KEYS if not isinstance(setting.get(word), dict | None)
        }
        properties[key] = documentation | {"anyOf": forms}
    return {"type": "object", "additionalProperties": False, "properties": properties, "required": required}


def _forms(exact: Schema, sections: Schema) -> list[Schema]:
    """Returns a schema for each way to write a value. Editors offer the first."""
    if "$ref" in exact:
        return _forms(sections[exact["$ref"].rpartition("/")[2]], sections)
    if "anyOf" in exact:
        return [form for option in exact["anyOf"] if option != _NULL for form in _forms(option, sections)]
    if exact is sections.get(Reward.__name__):  # A reward may be only its name, or a mapping from names to weights.
        weights = {"type": "object", "additionalProperties": {"anyOf": _forms({"type": "number"}, sections)}}
        return [{"type": "string"}, _section(exact, sections), weights]
    if "properties" in exact:
        return [_section(exact, sections)]
    kind, plain = (
        exact.get("type"),
        {key: value for key, value in exact.items() if key not in (*_DOCUMENTATION_KEYS, "title")},
    )
    if choices := exact.get("enum") or ([exact["const"]] if "const" in exact else None):
        return [{"enum": choices}, *([_any_case(choices)] if "enum" in exact else [])]
    if kind in _NUMBER_PATTERNS:
        units = plain.pop("units", None)
        pattern = _NUMBER_PATTERNS[kind] + (rf"|^\d+(\.\d+)? ?[{units}]$" if units else "")
        return [_with_bounds(plain), {"type": "string", "pattern": pattern}]
    if kind == "boolean":
        return [plain, {"enum": [0, 1]}, _any_case(_BOOLEANS)]
    if kind == "string":
        return [{"type": ["string", "number", "boolean"], "minLength": exact.get("minLength", 0)}]
    if kind == "array":
        item = _forms(exact.get("items", {}), sections)
        return [{"type": "array", "items": {"anyOf": item}}, *item, {"type": "string", "pattern": ","}]
    if kind == "object" and isinstance(values := exact.get("additionalProperties"), dict):
        return [{"type": "object", "additionalProperties": {"anyOf": [*_forms(values, sections), _NULL]}}]
    return [plain]


def _with_bounds(exact: Schema) -> Schema:
    """Renames the bounds that pydantic leaves under its own names when a validator wraps the type."""
    names = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
    return {names.get(key, key): value for key, value in exact.items()}


def _any_case(choices: Any) -> Schema:
    """Returns a schema that matches the choices in any case, and with `_` for `-`."""

    def either(match: re.Match[str]) -> str:
        return "[-_]" if match[0] == "-" else f"[{match[0].lower()}{match[0].upper()}]"

    spellings = (re.sub("[A-Za-z-]", either, str(choice)) for choice in choices)
    return {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}
