"""Pins the revisions of a recipe's model and data sets, and tells whether a pinned model has changed."""

import re
from collections.abc import Iterable

from orchestrator.files import locations
from orchestrator.files.bucket import BucketLocation, listing_digest, model_entries
from orchestrator.files.hub import is_hub_id
from orchestrator.models.files import weight_file_names
from orchestrator.recipe.schema import DataSource, Recipe

_SETTINGS_FILE = re.compile(
    r"(.*_)?config\.json|.*\.index\.json|.*(tokenizer|vocab|chat_template).*\.(json|txt)|merges\.txt|tekken\.json"
    r"|special_tokens_map\.json|added_tokens\.json|.*\.(jinja|model|tiktoken)"
)


_TRAINING_FILE = re.compile(r"(train|training|trainer|eval|run|wandb|deepspeed|ds|axolotl)_.*")


def defining_files(names: Iterable[str]) -> list[str]:
    """Returns the files of a folder that decide how its model behaves, without notes, results or training state."""
    names = sorted(names)
    weights = weight_file_names(names)
    return [
        name for name in names if name in weights or (_SETTINGS_FILE.fullmatch(name) and not _TRAINING_FILE.match(name))
    ]


def bucket_revision(url: str) -> str:
    """Returns a digest that changes with any file that defines a model in a bucket, and with no other file."""
    return BucketLocation(url, "model").pin(defining_files)


def has_bucket_revision(url: str, pinned: str, pinned_at: float) -> bool:
    """Returns whether a model in a bucket is still the one that was pinned.

    The first release pinned every file of the folder. Its digest still holds if only other files were added since.
    """
    by_name = model_entries(url)
    defining = defining_files(by_name)
    earlier = (entry for name, entry in by_name.items() if name in defining or entry.modified_at <= pinned_at)
    return pinned in (bucket_revision(url), listing_digest(earlier), listing_digest(by_name.values()))


def pin_revisions(recipe: Recipe) -> Recipe:
    """Returns the recipe with exact revisions, so that every attempt gets the same files.

    A model or a data set on the hub is pinned by its commit, and a model in a bucket by a digest of its files.
    """
    if recipe.model:
        location = locations.open_location(recipe.model, recipe.revision)
        if revision := location.pin(defining_files):
            recipe = recipe.model_copy(update={"revision": revision})
    if recipe.teacher:
        recipe = recipe.with_teacher(pin_revisions(recipe.teacher))
    if recipe.data and recipe.data.sources:
        recipe = recipe.model_copy(update={"data": recipe.data.with_sources(_pinned_revision)})
    return recipe


def _pinned_revision(source: DataSource) -> dict[str, object]:
    """Returns the change to a source's settings that pins it. Only a data set on the hub is pinned."""
    if not is_hub_id(source.path):
        return {}
    return {"revision": locations.open_location(source.path, source.revision, "dataset").pin(list)}
