"""What a supervisor does while the store is down or denies access."""

import random
from types import SimpleNamespace

import pytest

from orchestrator.providers.registry import Providers
from orchestrator.runs.records.machines import Presence
from orchestrator.storage.base import StoreDenied, StoreUnavailable
from orchestrator.supervisor.outage import Outage
from tests.policy.cases import NOW, SPOT, attempt, spec, state
from tests.simulation.world import World


def test_a_denial_is_tolerated_as_long_as_the_worker_retries_however_long_this_computer_slept():
    outage, denied = Outage(), StoreDenied("No.")
    outage.tolerate(StoreUnavailable("Down."), NOW - 30_000, spec())
    outage.tolerate(denied, NOW - 20_000, spec())
    for waited_s in range(0, 3700, 100):
        outage.tolerate(denied, NOW + waited_s, spec())
    with pytest.raises(StoreDenied):
        outage.tolerate(denied, NOW + 3800, spec())


@pytest.mark.parametrize(
    ("presence", "releases"), [(Presence.WORKING, 0), (Presence.UNREACHABLE, 1), (Presence.IDLE, 1)]
)
def test_an_overdue_machine_is_deleted_during_an_outage_unless_it_works(presence, releases):
    released = []
    providers = Providers(SimpleNamespace(probe=lambda _: presence, release=released.append))
    Outage().release_overdue(state(attempt(1, SPOT, expires_at=NOW - 1)), NOW, providers, World(random.Random()).submit)
    assert len(released) == releases
