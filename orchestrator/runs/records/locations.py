"""Resolves the addresses in a recipe that point into a store, even after the store has moved or is spelled anew."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.messages.errors import InputError
from orchestrator.recipe.values import NAME
from orchestrator.runs.records.layout import ATTEMPT, DATA, UPLOADS, attempt_ids
from orchestrator.runs.records.migrations import store_address_in
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store

_ATTEMPT_KEY = rf"(?P<run>{NAME.pattern})/(?:attempts|checkpoints)/(?P<attempt>{ATTEMPT.pattern})(?:/[\w./-]*)?"
RESULT_FOLDER = re.compile(rf"{NAME.pattern}/attempts/{ATTEMPT.pattern}/output")
_WRITTEN_BY_ORCH = re.compile(rf"{_ATTEMPT_KEY}|(?:{DATA}|{UPLOADS}).+")


def key_of(store: Store, location: str) -> str | None:
    """Returns the key or folder that a path or an s3:// address means in this store, or None if it lies outside."""
    root, spellings = store.url, [location]
    if os.path.isabs(location):
        root, spellings = (
            os.path.realpath(root) if os.path.isabs(root) else root,
            [os.path.realpath(location), location],
        )
    elif "://" in location:
        with suppress(InputError):
            spellings = [open_store(location).url]
    if spellings[0].startswith(f"{root}/"):
        return spellings[0].removeprefix(f"{root}/")
    return next((key for spelling in spellings for key in attempt_keys_in(store, spelling)), None)


def attempt_keys_in(store: Store, text: str) -> Iterator[str]:
    """Yields each key of this store's attempts that a text mentions. Random attempt ids tell stores apart."""
    for match in re.finditer(rf"(?<=/){_ATTEMPT_KEY}", text):
        if match["attempt"] in attempt_ids(store, match["run"]):
            yield match[0].rstrip("/")


def relocate_spec(spec: RunSpec, url: str) -> RunSpec:
    """Returns the spec with its addresses inside its own store rewritten to `url`, the store's present address."""
    if (old_url := spec.stored_at or store_address_in(spec.recipe)) in (None, url):
        return spec

    def new_location(location: str | None) -> str | None:
        key = (location or "").removeprefix(f"{old_url}/")
        return f"{url}/{key}" if key != location and _WRITTEN_BY_ORCH.fullmatch(key) else location

    recipe = spec.recipe
    changes = {name: new_location(getattr(recipe, name)) for name in ("model", "tokenizer") if getattr(recipe, name)}
    recipe = recipe.model_copy(update=changes)
    if recipe.start.adapter:
        recipe = recipe.changed("start", adapter=new_location(recipe.start.adapter))
    if recipe.distill.teacher:
        places = {name: new_location(getattr(recipe.distill, name)) for name in ("teacher", "adapter", "tokenizer")}
        recipe = recipe.changed("distill", **places)
    return spec.replace(recipe=recipe, stored_at=spec.stored_at and url)
