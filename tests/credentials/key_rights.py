"""Stores runs, and finds out what the key that a machine is sent may do in the store."""

import functools
import os
from contextlib import contextmanager
from unittest import mock

from orchestrator.credentials.worker_keys import WorkerKeys
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Missing, StoreDenied
from orchestrator.storage.open import open_store

ATTEMPT = "000001-abcdef"


def stored_run(store, name, provider="runpod", recipe=None, **fields):
    """Stores the spec of a run with five hours of work at `provider`, and returns it."""
    candidates = (Candidate(offer=Offer(provider=provider), work_hours=5),)
    spec = RunSpec(
        recipe=Recipe(name=name, **recipe or {}), created_at=1, orch_version="0", candidates=candidates, **fields
    )
    write_spec(store, spec)
    return spec


@contextmanager
def on_machine(env):
    """Replaces the user's keys in the environment with `env`, and keeps the address of the test's server."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("ORCH_STORE", "AWS_ACC", "AWS_SE"))
    }
    with mock.patch.dict(os.environ, kept | env, clear=True):
        yield


def as_worker(store, spec):
    """Returns a context in which the environment has only the keys that a worker of this run is sent."""
    return on_machine(WorkerKeys(store, spec, ATTEMPT).env())


@functools.cache
def _cached_store(url, *environment):
    """Opens a store once for each environment, since a boto3 client takes a tenth of a second to make."""
    return open_store(url, 10)  # MinIO may reset a connection on which it has denied a write.


def rights(url, key):
    """Returns some of r, w and l, for reading and writing that key and for listing its folder."""
    store, letters = _cached_store(url, *os.environ.items()), ""
    folder = key.rpartition("/")[0] + "/" * ("/" in key)
    trials = {"r": lambda: store.get(key), "w": lambda: store.put(key, b"{}"), "l": lambda: store.list(folder)}
    for letter, trial in trials.items():
        try:
            trial()
        except StoreDenied:
            continue
        except Missing:
            pass
        letters += letter
    return letters
