"""Reads what a plan can learn from the store: its location, measured speeds, boot times and preemption rates."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from orchestrator.planning.history.measurements import MachineKind, Measurement, load_measurements
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.billing import stages
from orchestrator.runs.journal import all_states
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import RunState
from orchestrator.storage.access import locate_store
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.open import open_store
from orchestrator.storage.site import guess_site, has_keys

_BOOTS_COUNTED = 9


@dataclass(frozen=True)
class StoreHistory:
    """What the store and its earlier runs tell a plan. The defaults stand for having no store."""

    site: StoreSite = field(default_factory=StoreSite)
    measurements: Mapping[MachineKind, Measurement] = field(default_factory=dict)
    preemptions_per_hour: Callable[[Offer], float | None] = lambda offer: None
    notes: tuple[str, ...] = ()
    boot_s: Mapping[str, float] = field(default_factory=dict)  # This maps a provider to its usual boot time.


def read_history(store: Store | str | None, recipe: Recipe) -> StoreHistory:
    """Returns what the store can tell, and never fails for want of it. An S3 address is read only if there are keys."""
    if store is None:
        return StoreHistory()
    if isinstance(store, str):
        if store.strip().lower().startswith("s3://") and not has_keys():
            return StoreHistory(StoreSite(*guess_site()[:2]))
        store = open_store(store, retry_timeout_s=0)

    try:
        measurements, states = load_measurements(store, recipe), all_states(store)
    except StoreError as error:
        site = StoreSite(*guess_site()[:2]) if store.url.startswith("s3://") else StoreSite()
        return StoreHistory(site, notes=(f"Earlier runs are left out, since the store cannot be read: {error}",))
    location = locate_store(store)
    site = StoreSite(location.kind, location.region or (guess_site().region if location.kind == "s3" else None))
    if not states:
        return StoreHistory(site, measurements)
    from orchestrator.policy.deadline.history import preemptions_per_hour  # This imports numpy, which is slow.

    return StoreHistory(
        site, measurements, lambda offer: preemptions_per_hour(states, offer), boot_s=median_boot_s(states)
    )


def median_boot_s(history: Iterable[RunState]) -> dict[str, float]:
    """Returns the median of each provider's latest boot times. CPU machines install far less, and are left out."""
    seen = defaultdict(list)
    for state in history:
        for attempt in state.attempts:
            if attempt.candidate.offer.gpu and (seconds := stages.boot_s(state, attempt)):
                seen[attempt.candidate.offer.provider].append((attempt.started_at, seconds))
    return {
        provider: statistics.median(seconds for _, seconds in sorted(starts)[-_BOOTS_COUNTED:])
        for provider, starts in seen.items()
    }
