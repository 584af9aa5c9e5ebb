"""Deletes the checkpoints that a run no longer needs, after each commit."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from orchestrator.checkpoints.catalog import Catalog
from orchestrator.checkpoints.cooldowns import was_trained_under
from orchestrator.checkpoints.manifest import MANIFEST, CheckpointLocation, Manifest
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store, StoreError, StoreFull
from orchestrator.system.threads import in_parallel


def is_milestone(step: int, keep_every_steps: int | None) -> bool:
    return bool(keep_every_steps and step and step % keep_every_steps == 0)


def _classify(
    catalog: Catalog, keep: int, keep_every_steps: int | None
) -> tuple[list[CheckpointLocation], list[CheckpointLocation]]:
    """Returns the checkpoints to delete, and the milestones to keep permanently.

    The others stay for now: the latest `keep` undamaged steps, damaged ones that are newer than every good one, the
    one with the lowest held-out loss, and the last and the best before the cooldown. Those of a cooldown that was given
    up go.
    """
    kept_steps: set[int] = set()
    special_steps: set[int | None] = set()
    latest: Manifest | None = None
    to_delete, permanent = list[CheckpointLocation](), list[CheckpointLocation]()
    copies = Counter(location.step for location in catalog.committed)
    for location in reversed(catalog.committed):
        step, milestone = location.step, is_milestone(location.step, keep_every_steps)
        beyond_keep = len(kept_steps) >= keep
        if milestone and copies[step] == 1 and beyond_keep:
            # This milestone stays whatever its manifest says, and a long run has too many manifests to read.
            permanent.append(location)
            continue
        if (checkpoint := catalog.inspect(location)) is None:
            continue
        milestone |= bool(checkpoint.manifest and checkpoint.manifest.milestone)
        if not kept_steps and (latest := checkpoint.manifest):
            special_steps = {_best_step(latest, copies), _cooldown_start(latest)}
        elif latest and checkpoint.manifest and step == _cooldown_start(latest):
            special_steps.add(_best_step(checkpoint.manifest, copies))  # A run that goes on from here has this best.
        if latest and checkpoint.manifest and not was_trained_under(checkpoint.manifest, latest.cooldown):
            (permanent if milestone and step not in kept_steps else to_delete).append(location)
            continue
        # A damaged checkpoint may be all that is left, so it stays until a good one follows. A milestone always stays.
        if step in kept_steps or (
            not milestone and step not in special_steps and (beyond_keep or (checkpoint.problem and kept_steps))
        ):
            to_delete.append(location)
            continue
        if not checkpoint.problem:
            kept_steps.add(step)
        if beyond_keep and milestone:
            permanent.append(location)
    return to_delete, permanent


def _best_step(manifest: Manifest, stored_steps: Container[int]) -> int | None:
    return manifest.ranking.best_among(stored_steps) if manifest.ranking else None


def _cooldown_start(manifest: Manifest) -> int | None:
    return manifest.cooldown[0][0] if manifest.cooldown else None


@contextmanager
def clean_up_if_full(store: Store, prefix: str) -> Iterator[None]:
    """Deletes what was uploaded under `prefix` if the store turns out to be full.

    Use it around a save's uploads but not around its commit, which may have succeeded even if it seems to fail.
    """
    try:
        yield
    except StoreFull:  # Heartbeats and logs need the space, and so does the next try.
        with suppress(StoreError):
            store.delete([entry.key for entry in store.list(prefix)])
        raise


class Retention:
    """Applies the retention settings for one attempt.

    It remembers which checkpoints stay permanently, so that the cost of `apply` does not grow with their number.
    """

    def __init__(self, store: Store, run: str, attempt: str, keep: int, keep_every_steps: int | None = None) -> None:
        self._store, self._run, self._attempt = store, run, attempt
        self._keep, self.keep_every_steps = max(keep, 1), keep_every_steps
        self._may_delete_later: set[CheckpointLocation] = set()
        self._permanent: dict[int, list[CheckpointLocation]] = {}  # The keys are steps.
        self._rejected: dict[str, str] = {}
        self._saves_until_full_listing = 0

    def begin(self, location: CheckpointLocation) -> None:
        """Notes a new save. Call it before the save writes anything."""
        self._may_delete_later |= {location, *self._permanent.pop(location.step, ())}

    def apply(self) -> list[CheckpointLocation]:
        """Deletes the unneeded checkpoints, and returns them. Call it between an attempt's saves, never during one."""
        is_full_listing = not self._saves_until_full_listing
        catalog = Catalog(self._store, self._run) if is_full_listing else self._partial_catalog()
        if any(other > self._attempt for other in catalog.attempts):
            return []  # A later attempt may be restoring any of these checkpoints, and will delete them itself.
        to_delete, permanent = _classify(catalog, self._keep, self.keep_every_steps)
        # Another attempt's uncommitted data is left alone, since that attempt may be alive and about to commit.
        own_locations = (location for location in catalog.sizes if location.attempt == self._attempt)
        abandoned = [location for location in own_locations if MANIFEST not in catalog.sizes[location]]
        # If a deletion below fails, the count stays at zero and the next call lists everything. Only a full listing
        # shows what such a failure left, or what an earlier attempt committed late.
        saves_left = self._saves_until_full_listing - 1
        self._saves_until_full_listing = 0
        # The manifests go first, so that no committed checkpoint ever lacks data.
        self._store.delete([location.prefix + MANIFEST for location in to_delete])
        self._store.delete(
            [
                location.prefix + name
                for location in to_delete + abandoned
                for name in catalog.sizes[location]
                if name != MANIFEST
            ]
        )
        # The next full listing comes after as many saves as there are milestones, so its cost per save is constant.
        if is_full_listing:
            self._permanent, self._rejected, saves_left = {}, catalog.rejected, len(permanent)
        for location in permanent:
            self._permanent.setdefault(location.step, []).append(location)
        self._may_delete_later = set(catalog.committed) - {*to_delete, *permanent}
        self._saves_until_full_listing = saves_left
        return to_delete

    def _partial_catalog(self) -> Catalog:
        """Lists the checkpoints that may be deleted later, and then whatever later attempts have written."""
        root = RunKeys(self._run).checkpoints
        listings = in_parallel(self._store.list, [location.prefix for location in self._may_delete_later])
        # "0" sorts right after "/", so this skips all of this attempt's keys.
        listings.append(self._store.list(root, after=f"{root}{self._attempt}0"))
        catalog = Catalog(self._store, self._run, chain.from_iterable(listings))
        catalog.rejected |= self._rejected
        return catalog
