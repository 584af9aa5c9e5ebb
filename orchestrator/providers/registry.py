"""Which kind of provider answers to a name."""

from collections.abc import Iterable

from orchestrator.errors import require_extra
from orchestrator.providers.base import Provider
from orchestrator.providers.local import LocalProvider
from orchestrator.providers.skypilot import SkyPilotProvider
from orchestrator.recipe import Recipe
from orchestrator.runs.records import LOCAL, Offer


class Providers:
    """One of each kind, since a provider remembers its launches. `only` stands in for them all."""

    def __init__(self, only: Provider | None = None) -> None:
        self.here: Provider = only or LocalProvider()
        self.clouds: Provider = only or SkyPilotProvider()

    def named(self, name: str) -> Provider:
        return self.here if name == LOCAL else self.clouds

    def of(self, offer: Offer) -> Provider:
        if isinstance(provider := self.named(offer.provider), SkyPilotProvider):
            require_extra("cloud", "sky", "Managing rented machines")  # Or a deletion would be retried for ever.
        return provider

    def chosen(self, names: Iterable[str]) -> dict[Provider, list[str]]:
        """The kinds behind `compute.providers`, each with its own names. No name means every cloud."""
        kinds: dict[Provider, list[str]] = {}
        for name in dict.fromkeys(names):
            kinds.setdefault(self.named(name), []).append(name)
        return kinds or {self.clouds: []}


def flagged(provider: str | None) -> list[str]:
    """The names that `--provider` gives. `skypilot` gives none, and so leaves the recipe's."""
    return [] if (provider or "skypilot").lower() == "skypilot" else str(provider).lower().replace(",", " ").split()


def with_provider(recipe: Recipe, provider: str | None) -> Recipe:
    names = flagged(provider)
    return recipe.changed("compute", providers=tuple(names)) if names else recipe
