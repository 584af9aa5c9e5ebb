"""After a commit, delete the checkpoints that the run no longer needs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from orchestrator.checkpoints.catalog import Catalog
from orchestrator.checkpoints.manifest import MANIFEST, Place
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store, StoreError, StoreFull
from orchestrator.system.threads import in_parallel


def is_milestone(step: int, keep_every_steps: int | None) -> bool:
    return bool(keep_every_steps and step and step % keep_every_steps == 0)


def _sort_out(catalog: Catalog, keep: int, keep_every_steps: int | None) -> tuple[list[Place], list[Place]]:
    """Those to delete, and those to keep for good.

    The rest are the latest `keep` undamaged steps or lie among them, or have the lowest held-out loss.
    """
    kept_steps: set[int] = set()
    doomed, lasting, best = [], [], None
    copies = Counter(place.step for place in catalog.committed)
    for place in reversed(catalog.committed):
        step, milestone = place.step, is_milestone(place.step, keep_every_steps)
        old = len(kept_steps) >= keep
        if milestone and copies[step] == 1 and old:
            lasting.append(place)  # Whatever its manifest says, and a long run has many to read.
            continue
        if (found := catalog.inspect(place)) is None:
            continue
        milestone |= bool(found.manifest and found.manifest.milestone)
        if not kept_steps and found.manifest and found.manifest.ranking:
            best = found.manifest.ranking.best_among(copies)
        # What is left of a damaged one may be all that there is: until a good one follows, or of its milestone.
        if step in kept_steps or (not milestone and step != best and (old or (found.problem and kept_steps))):
            doomed.append(place)
            continue
        if not found.problem:
            kept_steps.add(step)
        if old and milestone:
            lasting.append(place)
    return doomed, lasting


@contextmanager
def freeing_room(store: Store, prefix: str) -> Iterator[None]:
    """Around a save's uploads, but not its commit, which may have landed even if it seems to fail."""
    try:
        yield
    except StoreFull:  # Heartbeats and logs need the room, and so does the next try.
        with suppress(StoreError):
            store.delete([entry.key for entry in store.list(prefix)])
        raise


class Retention:
    """One attempt's. It remembers which checkpoints stay for good, so that a round costs the same however many do."""

    def __init__(self, store: Store, run: str, attempt: str, keep: int, keep_every_steps: int | None = None) -> None:
        self._store, self._run, self._attempt = store, run, attempt
        self._keep, self.keep_every_steps = max(keep, 1), keep_every_steps
        self._undecided: set[Place] = set()
        self._lasting: dict[int, list[Place]] = {}  # By step.
        self._rejected: dict[str, str] = {}
        self._short_rounds_left = 0

    def begin(self, place: Place) -> None:
        """Call before a save writes anything."""
        self._undecided |= {place, *self._lasting.pop(place.step, ())}

    def apply(self) -> list[Place]:
        """Call between an attempt's saves, never during one. Returns what it deleted."""
        whole = not self._short_rounds_left
        catalog = Catalog(self._store, self._run) if whole else self._recent()
        if any(other > self._attempt for other in catalog.attempts):
            return []  # Superseded: the successor may be restoring any of these, and will clear up itself.
        doomed, lasting = _sort_out(catalog, self._keep, self.keep_every_steps)
        # Another attempt's uncommitted data is not ours to judge: it may be alive, and about to commit.
        own = (place for place in catalog.sizes if place.attempt == self._attempt)
        abandoned = [place for place in own if MANIFEST not in catalog.sizes[place]]
        # Only a whole listing shows what a predecessor has committed late, or a deletion left that fails below.
        rounds_left, self._short_rounds_left = self._short_rounds_left - 1, 0
        self._store.delete([place.prefix + MANIFEST for place in doomed])  # Withdrawn before any of its data goes.
        self._store.delete([p.prefix + n for p in doomed + abandoned for n in catalog.sizes[p] if n != MANIFEST])
        if whole:  # The next comes after as many saves as this one listed milestones, so its share of each is constant.
            self._lasting, self._rejected, rounds_left = {}, catalog.rejected, len(lasting)
        for place in lasting:
            self._lasting.setdefault(place.step, []).append(place)
        self._undecided = set(catalog.committed) - {*doomed, *lasting}
        self._short_rounds_left = rounds_left
        return doomed

    def _recent(self) -> Catalog:
        """The undecided checkpoints and then, as in a whole listing, whatever later attempts have written."""
        root = RunKeys(self._run).checkpoints
        listings = in_parallel(self._store.list, [place.prefix for place in self._undecided])
        listings.append(self._store.list(root, after=f"{root}{self._attempt}0"))  # '0' follows '/'.
        catalog = Catalog(self._store, self._run, chain.from_iterable(listings))
        catalog.rejected |= self._rejected
        return catalog
