"""The table of provider kinds, and which of them a name or a recipe means."""

from collections.abc import Iterable, Iterator

from orchestrator.messages.errors import InputError
from orchestrator.providers.base import Provider
from orchestrator.providers.hosts.provider import HostProvider
from orchestrator.providers.local import LocalProvider
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.records.offers import HOST, LOCAL, Capabilities, Offer

# A name in `compute.providers` or `--provider` picks its kind here. Every other name is one of SkyPilot's clouds.
CLOUDS = "*"
PROVIDER_KINDS: dict[str, type[Provider]] = {
    HOST: HostProvider,
    LOCAL: LocalProvider,
    CLOUDS: SkyPilotProvider,
}


class Providers:
    """One provider of each kind, since a provider remembers its launches. `only` stands in for them all."""

    def __init__(self, only: Provider | None = None) -> None:
        self._by_name = {name: only or kind() for name, kind in PROVIDER_KINDS.items()}
        self._only = only

    def __iter__(self) -> Iterator[Provider]:
        return iter(dict.fromkeys(self._by_name.values()))

    @property
    def here(self) -> Provider:
        return self._by_name[LOCAL]

    def named(self, name: str) -> Provider:
        return self._by_name.get(name, self._by_name[CLOUDS])

    def of(self, offer: Offer) -> Provider:
        provider = self.named(offer.provider)
        if not self._only:
            provider.require_installed()  # Otherwise a deletion would be retried for ever.
        return provider

    def kinds(self, names: Iterable[str]) -> dict[Provider, list[str]]:
        """Returns the providers that these names mean, each with its own names."""
        kinds: dict[Provider, list[str]] = {}
        for name in dict.fromkeys(names):
            kinds.setdefault(self.named(name), []).append(name)
        return kinds

    def chosen(self, compute: Compute) -> dict[Provider, list[str]]:
        """Returns the providers that a recipe may run on, each with the names that the recipe gives for it."""
        named = self.kinds(compute.providers)
        return {
            chosen: named.get(provider, [])
            for provider in self
            if (chosen := provider.for_recipe(compute, is_named=provider in named))
        }


def capabilities_of(recipe: Recipe) -> list[Capabilities]:
    """Returns the capabilities of every kind of machine that the recipe may run on."""
    return [each for provider in Providers().chosen(recipe.compute) for each in provider.offered_capabilities()]


def flagged(provider: str | None) -> list[str]:
    """The names that `--provider` gives."""
    return (provider or "").lower().replace(",", " ").split()


def narrowed(compute: Compute, provider: str | None) -> Compute:
    """To what `--provider` names, so also without the hosts unless it names `host`."""
    if not (names := flagged(provider)):
        return compute
    return compute.model_copy(update={"providers": tuple(names), "hosts": compute.hosts if HOST in names else ()})


def with_provider(recipe: Recipe, provider: str | None) -> Recipe:
    return recipe.model_copy(update={"compute": narrowed(recipe.compute, provider)}) if flagged(provider) else recipe


def all_but_hosts(compute: Compute) -> Compute:
    others = tuple(name for name in compute.providers if not Providers().named(name).capabilities.shared)
    return compute.model_copy(update={"providers": others, "hosts": ()})


def without_hosts(recipe: Recipe, purpose: str) -> Recipe:
    """For work that only rented machines, or this computer, can do."""
    compute = all_but_hosts(recipe.compute)
    if recipe.compute.providers and not compute.providers:
        raise InputError(f"{purpose} does not use compute.hosts. Name a cloud with --provider.")
    return recipe.model_copy(update={"compute": compute})
