"""Score a run's pairs with its starting weights, once. The scores are stored, so no second model is ever held.

A file is rows of a pair's key and its score, and is named by its hash. One that is damaged is worked out again.
"""

import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from orchestrator.data.reader import Packed
from orchestrator.data.shards import digest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.session.session import Session
from trainers.train.batches import MicroBatcher
from trainers.train.engine import Engine
from trainers.train.hardware import Hardware
from trainers.train.objectives import Preference, Reference

_ROW = np.dtype([("key", "<u8"), ("lead", "<f8")])
STORE_EVERY_S = 30.0
Batch = Sequence[Packed]


def load_reference(store: Store, run: str) -> Reference:
    keys = [entry.key for entry in store.list(RunKeys(run).reference) if entry.key.endswith(".bin")]
    files = zip(keys, in_parallel(store.get, keys), strict=True)
    sound = (content for key, content in files if key.endswith(f"/{digest(content)}.bin"))
    return {key: lead for content in sound for key, lead in np.frombuffer(content, _ROW).tolist()}


def complete_reference(
    session: Session,
    objective: Preference,
    engine: Engine,
    batcher: MicroBatcher,
    hardware: Hardware,
    batches: Iterable[Batch],
) -> None:
    """Collective, and before a restore. Whole batches are scored, so that where an attempt ended changes no bit."""
    unstored: Reference = {}
    stored_at = time.monotonic()

    def store() -> None:
        if unstored and hardware.rank == 0:
            content = np.array(list(unstored.items()), _ROW).tobytes()
            session.retrying_store.put(f"{RunKeys(session.spec.name).reference}{digest(content)}.bin", content)
            print(f"The starting weights have scored {len(objective.reference):,} pairs.", flush=True)
        unstored.clear()

    for batch in batches:
        session.alive()
        if hardware.any(objective.lacks(batch)):
            unstored |= (new := objective.measure(engine, batcher, hardware, batch))
            if not all(map(math.isfinite, new.values())):
                raise OrchError("The starting weights give a loss that is not finite. In fp16, try bf16.")
        if time.monotonic() - stored_at > STORE_EVERY_S:
            store()
            stored_at = time.monotonic()
    store()
