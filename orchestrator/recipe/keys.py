"""A recipe by dotted key: which keys there are, what each affects, and where two recipes differ."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from orchestrator.recipe.schema import DataSource, Recipe, Section
from orchestrator.recipe.secrets import revealed, without_secrets
from orchestrator.recipe.tags import IF_SET, Affects


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        kinds = () if get_origin(field.annotation) is tuple else (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        yield from _fields(inner, f"{prefix}{name}.") if inner else [(prefix + name, field)]


SETTINGS = dict(_fields(Recipe))
SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in SETTINGS if "." in key))


def all_keys() -> list[str]:
    return [*SETTINGS, *SECTIONS]


def setting_of(key: str) -> str | None:
    """The setting that a key is or, like `env.LR`, lies in."""
    return key if key in SETTINGS else "env" if key.startswith("env.") else None


def affects(key: str) -> Affects:
    return _tags(SETTINGS[setting_of(key) or key])


def _tags(field: FieldInfo) -> Affects:
    (tags,) = (each for each in field.metadata if isinstance(each, Affects))
    return tags


def _default(key: str) -> object:
    """A switch that is derived counts as unset while it is off."""
    return False if SETTINGS[key].default is None else SETTINGS[key].default


def values_affecting(recipe: Recipe, tags: Affects) -> dict[str, Any]:
    """The settings that have any of the tags, as JSON in the recipe's own shape."""
    chosen: dict[str, Any] = {}
    for key in (key for key in SETTINGS if affects(key) & tags):
        if IF_SET in affects(key) and value_of(recipe, key) in (None, _default(key)):
            continue
        section, _, name = key.rpartition(".")
        of_entries = {name for name, field in DataSource.model_fields.items() if _tags(field) & tags}
        (chosen.setdefault(section, {}) if section else chosen)[name] = key != "data.mix" or {"__all__": of_entries}
    return recipe.model_dump(mode="json", include=chosen)


def differences(old: Recipe, new: Recipe) -> dict[str, str]:
    """Dotted key -> the change in words, which show no secret. A secret equals the reference that stands for it."""

    def value(recipe: object, key: str) -> object:
        return "unset" if (found := value_of(recipe, key)) is None else found

    was, now = revealed(old), revealed(new)
    changed = [key for key in SETTINGS if value(was, key) != value(now, key)]
    was, now = without_secrets(old), without_secrets(new)
    return {key: f"{key} from {value(was, key)} to {value(now, key)}" for key in changed}


def value_of(recipe: object, key: str) -> object:
    return reduce(lambda section, name: getattr(section, name, None), key.split("."), recipe)
