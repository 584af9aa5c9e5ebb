"""Records of launches that a provider refused, and of the other offers that it would refuse too."""

from pydantic import model_validator

from orchestrator.runs.records import migrations
from orchestrator.runs.records.codec import Value
from orchestrator.runs.records.offers import Offer


class Scope(Value):
    """A subset of one provider's offers. With no field set, it is all of them."""

    region: str | None = None
    zone: str | None = None
    spot: bool | None = None
    gpu: str | None = None
    instance_type: str | None = None
    families: tuple[str, ...] = ()  # These are prefixes of instance types.
    least_vcpus: float = 0.0  # The vCPUs of all nodes count together. Smaller machines may still fit a quota.

    def contains(self, offer: Offer) -> bool:
        fields = ("region", "zone", "spot", "gpu", "instance_type")
        return (
            all(getattr(self, name) in (None, getattr(offer, name)) for name in fields)
            and (offer.instance_type or "").startswith(self.families or "")
            and (offer.vcpus or self.least_vcpus) * offer.nodes >= self.least_vcpus
        )

    def describe(self, provider: str) -> str:
        market = {True: "spot", False: "on-demand", None: ""}[self.spot]
        families = " and ".join(map(str.upper, self.families)) + " machines" if self.families else ""
        families = "standard machines" if len(self.families) > 3 else families
        size = f"of {self.least_vcpus:g} vCPUs or more" if self.least_vcpus else ""
        machines = " ".join(filter(None, (market, self.instance_type or self.gpu or families, size)))
        where = Offer(provider=provider, region=self.region or "", zone=self.zone).place
        return f"{machines} at {where}" if machines else where


class RefusedLaunch(Value):
    """A launch that a provider refused."""

    offer: Offer
    kind: str
    at: float
    message: str = ""
    scope: Scope | None = None  # Trying the offers in this scope is of no use until the user has acted.

    _migrate = model_validator(mode="before")(migrations.migrate_refusal)

    def rules_out(self, offer: Offer) -> bool:
        return self.scope is not None and offer.provider == self.offer.provider and self.scope.contains(offer)

    def __str__(self) -> str:
        return f"{self.scope.describe(self.offer.provider) if self.scope else self.offer}: {self.message}"
