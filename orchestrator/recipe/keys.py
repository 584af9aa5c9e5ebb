"""Address a recipe by dotted key: which keys there are, what each affects, and where two recipes differ."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from orchestrator.recipe.schema import DataSource, Recipe
from orchestrator.recipe.secrets import reveal_secrets, without_secrets
from orchestrator.recipe.tags import IF_SET, Affects
from orchestrator.recipe.values import Section


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields the dotted key and the field of each setting in a section, and in the sections within it."""
    for name, field in section.model_fields.items():
        kinds = () if get_origin(field.annotation) is tuple else (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        yield from _fields(inner, f"{prefix}{name}.") if inner else [(prefix + name, field)]


SETTINGS = dict(_fields(Recipe))
SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in SETTINGS if "." in key))


def all_keys() -> list[str]:
    return [*SETTINGS, *dict.fromkeys(key.rpartition(".")[0] for key in SETTINGS if "." in key)]


def setting_of(key: str) -> str | None:
    """Returns the setting that a key names or, like `env.LR`, lies within. Returns None for an unknown key."""
    return key if key in SETTINGS else "env" if key.startswith("env.") else None


def affects(key: str) -> Affects:
    """Returns the tags of a key, which say what changing it affects."""
    return _tags(SETTINGS[setting_of(key) or key])


def _tags(field: FieldInfo) -> Affects:
    (tags,) = (item for item in field.metadata if isinstance(item, Affects))
    return tags


def _default(key: str) -> object:
    """Returns the value that counts as unset.

    For a default of None that is False, so a derived switch is unset if off.
    """
    return False if SETTINGS[key].default is None else SETTINGS[key].default


def values_affecting(recipe: Recipe, tags: Affects) -> dict[str, Any]:
    """Returns the settings that have any of the tags, as JSON that is nested like the recipe."""
    chosen: dict[str, Any] = {}
    for key in (key for key in SETTINGS if affects(key) & tags):
        if IF_SET in affects(key) and value_of(recipe, key) in (None, _default(key)):
            continue
        *sections, name = key.split(".")
        mix_entry_keys = {name for name, field in DataSource.model_fields.items() if _tags(field) & tags}
        section = reduce(lambda outer, inner: outer.setdefault(inner, {}), sections, chosen)
        section[name] = key != "data.mix" or {"__all__": mix_entry_keys}
    return recipe.model_dump(mode="json", include=chosen)


def differences(old: Recipe, new: Recipe) -> dict[str, str]:
    """Maps each dotted key that differs to a description of the change, which shows no secret.

    A secret counts as equal to the reference that stands for it.
    """

    def value(recipe: object, key: str) -> object:
        return "unset" if (setting := value_of(recipe, key)) is None else setting

    before, after = reveal_secrets(old), reveal_secrets(new)
    changed = [key for key in SETTINGS if value(before, key) != value(after, key)]
    before, after = without_secrets(old), without_secrets(new)
    return {key: f"{key} from {value(before, key)} to {value(after, key)}" for key in changed}


def value_of(recipe: object, key: str) -> object:
    """Returns the value at a dotted key, or None if its section is absent."""
    return reduce(lambda section, name: getattr(section, name, None), key.split("."), recipe)
