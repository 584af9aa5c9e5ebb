"""The places in a store that a recipe names by address. They stay valid when the store moves or is spelled anew."""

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

_OF_AN_ATTEMPT = rf"(?P<run>{NAME.pattern})/(?:attempts|checkpoints)/(?P<attempt>{ATTEMPT.pattern})(?:/[\w./-]*)?"
RESULT = re.compile(rf"{NAME.pattern}/attempts/{ATTEMPT.pattern}/output")
_WRITTEN_BY_ORCH = re.compile(rf"{_OF_AN_ATTEMPT}|(?:{DATA}|{UPLOADS}).+")


def key_of(store: Store, location: str) -> str | None:
    """Returns the key or folder that a path or an s3:// address means in this store, however either is spelled."""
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
    return next((key for each in spellings for key in attempt_keys_in(store, each)), None)


def attempt_keys_in(store: Store, text: str) -> Iterator[str]:
    """Yields each key of this store's attempts that a text mentions. An attempt's random id tells whose it is."""
    for found in re.finditer(rf"(?<=/){_OF_AN_ATTEMPT}", text):
        if found["attempt"] in attempt_ids(store, found["run"]):
            yield found[0].rstrip("/")


def relocated(spec: RunSpec, url: str) -> RunSpec:
    """Returns the spec with the places that lay in its own store under that store's present address."""
    if (before := spec.stored_at or store_address_in(spec.recipe)) in (None, url):
        return spec

    def moved(location: str | None) -> str | None:
        key = (location or "").removeprefix(f"{before}/")
        return f"{url}/{key}" if key != location and _WRITTEN_BY_ORCH.fullmatch(key) else location

    recipe = spec.recipe
    changes = {name: moved(getattr(recipe, name)) for name in ("model", "tokenizer") if getattr(recipe, name)}
    recipe = recipe.model_copy(update=changes)
    if recipe.start.adapter:
        recipe = recipe.changed("start", adapter=moved(recipe.start.adapter))
    return spec.replace(recipe=recipe, stored_at=spec.stored_at and url)
