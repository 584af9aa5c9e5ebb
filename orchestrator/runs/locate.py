"""Finds the store that a command refers to."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import check_name
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

StoreName = str | os.PathLike[str] | None

DEFAULT_STORE = "orch-runs"


def store_url(given: StoreName, recipe: Recipe | None = None) -> str | None:
    """Returns the store named by `--store`, or else by ORCH_STORE, or else by the recipe."""
    return os.fspath(given or "") or os.environ.get("ORCH_STORE") or (recipe.checkpoint.store if recipe else None)


def find_store(given: StoreName, run: str | None = None) -> Store:
    """Opens the store named by `--store` or ORCH_STORE.

    If neither is set, it opens the store in which this computer launched that run, or else its last run, or else
    ./orch-runs.
    """
    if run is not None:
        try:
            check_name(run)
        except ValueError as error:
            raise InputError(f"{run!r:.100} is not a run's name, which {error}.") from error
    url = store_url(given)
    for name in (run or "", ""):
        with suppress(OSError):
            url = url or _address_file(name).read_text(encoding="utf-8")
    return open_store(url or DEFAULT_STORE)


def remember_store(store: Store, run: str) -> None:
    """Notes the store in this computer's cache, as that of this run and of the last run."""
    with suppress(OSError):
        for name in (run, ""):
            _address_file(name).write_text(store.url, encoding="utf-8")


def _address_file(run: str) -> Path:
    """Returns the cache file that holds a run's store address. The empty name stands for the last run."""
    return cache_dir("stores") / hashlib.sha256(run.encode()).hexdigest()[:24]
