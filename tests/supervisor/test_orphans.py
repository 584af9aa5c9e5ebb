"""Deleting orphaned machines, which are in no run's journal."""

import pytest

from orch import api
from orchestrator.cleanup.garbage import find_garbage, remove_garbage
from orchestrator.messages.errors import OrchError, OrchWarning
from orchestrator.providers.base import ProviderError
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from orchestrator.storage.open import open_store
from orchestrator.supervisor import orphans
from orchestrator.supervisor.control import cancel
from tests.policy.cases import spec


class RefusingProvider:
    """Refuses to delete each named machine the given number of times."""

    def __init__(self, **refusals):
        self.refusals_left = refusals

    def listed(self, *_):
        offer = Offer(provider="verda", region="FIN-01")
        return [(self, Machine(name=name, offer=offer, requested_at=0)) for name in self.refusals_left]

    def release(self, machine):
        if self.refusals_left[machine.name]:
            self.refusals_left[machine.name] -= 1
            raise ProviderError("It is still provisioning.")
        del self.refusals_left[machine.name]
        return True


@pytest.fixture
def store(tmp_path):
    """A store with a run that has lost every event."""
    store = open_store(str(tmp_path))
    codec.write(store, RunKeys("run").spec, spec().replace(candidates=()))
    return store


@pytest.mark.parametrize(
    "remove", [lambda store: cancel(store, "run"), lambda store: remove_garbage(store, find_garbage(store))]
)
def test_a_refused_deletion_is_repeated_and_a_machine_that_stays_is_named(store, monkeypatch, remove):
    provider = RefusingProvider(stuck=10**9, starting=2)
    monkeypatch.setattr(orphans, "listed_machines", provider.listed)
    monkeypatch.setattr(orphans, "_RETRY_S", 0.01)
    monkeypatch.setattr(orphans, "_RETRY_TIMEOUT_S", 1)
    with pytest.raises(OrchError, match=r"^stuck at verda.* may still be billing.*\n.*`orch gc --store .*$"):
        remove(store)
    assert list(provider.refusals_left) == ["stuck"]


def test_the_api_says_that_a_provider_was_not_searched(store, monkeypatch):
    monkeypatch.setattr(orphans, "listed_machines", lambda _, warn, *__: warn("Not searched: verda.") or [])
    with pytest.warns(OrchWarning, match="Not searched: verda"):
        api.cancel("run", store=store.url)
