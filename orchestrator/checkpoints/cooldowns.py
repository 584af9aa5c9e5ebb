"""Stores a run's cooldown, and tells which checkpoints were trained under it.

Every attempt stores the cooldown that it goes on with, even if that has not begun, and the latest attempt's counts. So
a paused worker that wakes up and decides otherwise changes nothing.
"""

from orchestrator.checkpoints.manifest import Manifest
from orchestrator.runs.records import codec
from orchestrator.runs.records.cooldown import Cooldown, Descent, Spans, spans_before
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store


def read_cooldown(store: Store, spec: RunSpec) -> Cooldown | None:
    """Returns the cooldown that the run goes on with, or None if its schedule has none."""
    if not spec.recipe.train.cools_down:
        return None
    undecided = Cooldown(extensions=spec.extensions)
    if spans := spec.recipe.train.cooldown:
        descents = (Descent(after_step=after, last_step=last, cause="steps") for after, last in spans)
        return undecided.replace(descents=tuple(descents))
    for entry in reversed(store.list(RunKeys(spec.name).cooldowns)):
        if stored := codec.read_if_intact(store, entry.key, Cooldown):
            return stored if stored.extensions == spec.extensions else undecided
    return undecided


def write_cooldown(store: Store, run: str, attempt: str, cooldown: Cooldown) -> None:
    codec.write(store, RunKeys(run).attempt(attempt).cooldown, cooldown)


def was_trained_under(manifest: Manifest, spans: Spans | None) -> bool:
    """Returns whether a checkpoint's steps had the rates that this cooldown gives them."""
    return spans_before(manifest.cooldown, manifest.step) == spans_before(spans, manifest.step)


def can_go_on_from(manifest: Manifest, cooldown: Cooldown | None) -> bool:
    """Returns whether a run with this result of `read_cooldown` may restore a checkpoint."""
    return cooldown is None or was_trained_under(manifest, cooldown.spans)
