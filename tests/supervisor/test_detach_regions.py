"""Where a detached supervisor, which holds the run's keys, may be rented."""

import pytest

from orchestrator.messages.errors import OrchError
from orchestrator.providers.skypilot import availability, catalog
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.supervisor.detach import supervisor_offers

SMALL = [
    *(Offer(provider="aws", region=f"ap-south-{number}", usd_per_hour=0.01 * number) for number in range(1, 9)),
    Offer(provider="aws", region="eu-west-1", usd_per_hour=0.11),
    Offer(provider="gcp", region="europe-west4", usd_per_hour=0.2),
]


def places(monkeypatch, regions, *workers):
    """Returns the regions offered for the supervisor. Each of `workers` is a (provider, region) pair."""
    monkeypatch.setattr(
        catalog, "supervisor_machines", lambda names: [offer for offer in SMALL if offer.provider in names]
    )
    monkeypatch.setattr(availability, "in_enabled_zones", list)
    candidates = tuple(Candidate(offer=Offer(provider=provider, region=region)) for provider, region in workers)
    recipe = Recipe(name="run", compute={"regions": regions})
    return [
        offer.region
        for offer in supervisor_offers(RunSpec(recipe=recipe, created_at=0, orch_version="0", candidates=candidates))
    ]


@pytest.mark.parametrize("named", ["EU-West-1", "euw1-az2"])
def test_least_privilege_the_supervisor_stays_within_the_recipes_regions(monkeypatch, named):
    assert places(monkeypatch, [named], ("aws", "eu-west-1")) == ["eu-west-1"]
    assert places(monkeypatch, [], ("aws", "eu-west-1"))[0] == "ap-south-1"
    with pytest.raises(OrchError, match="in eu-north-1 for --detach"):
        places(monkeypatch, ["eu-north-1"], ("aws", "eu-north-1"))


def test_a_supervisor_that_must_rent_at_gcp_goes_there_first(monkeypatch):
    assert places(monkeypatch, [], ("aws", "eu-west-1"), ("gcp", "europe-west4"))[0] == "europe-west4"
