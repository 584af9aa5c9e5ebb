"""Which kind of provider answers to a name."""

from collections.abc import Iterable

from orchestrator.messages.errors import InputError, require_extra
from orchestrator.providers.base import Provider
from orchestrator.providers.hosts.offers import capabilities_at
from orchestrator.providers.hosts.provider import HostProvider
from orchestrator.providers.local import LocalProvider
from orchestrator.providers.skypilot.accounts import is_any_cloud_set_up
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.records.offers import HOST, LOCAL, Capabilities, Offer


class Providers:
    """One of each kind, since a provider remembers its launches. `only` stands in for them all."""

    def __init__(self, only: Provider | None = None) -> None:
        self.here: Provider = only or LocalProvider()
        self.hosts: Provider = only or HostProvider()
        self.clouds: Provider = only or SkyPilotProvider()

    def named(self, name: str) -> Provider:
        return self.here if name == LOCAL else self.hosts if name == HOST else self.clouds

    def of(self, offer: Offer) -> Provider:
        if isinstance(provider := self.named(offer.provider), SkyPilotProvider):
            require_extra("cloud", "sky", "Managing rented machines")  # Or a deletion would be retried for ever.
        return provider

    def kinds(self, names: Iterable[str]) -> dict[Provider, list[str]]:
        """Each with its own names."""
        kinds: dict[Provider, list[str]] = {}
        for name in dict.fromkeys(names):
            kinds.setdefault(self.named(name), []).append(name)
        return kinds

    def chosen(self, compute: Compute) -> dict[Provider, list[str]]:
        """No name means every cloud. Beside hosts, it means every cloud that is set up, which may be none."""
        kinds = self.kinds(compute.providers)
        if kinds.pop(self.hosts, None) and not compute.hosts:
            raise InputError("The provider `host` stands for compute.hosts, and that names none. Add [me@box] there.")
        if not compute.providers and (not compute.hosts or is_any_cloud_set_up()):
            kinds[self.clouds] = []
        return ({HostProvider(compute.hosts): [HOST]} if compute.hosts else {}) | kinds


def capabilities_of(recipe: Recipe) -> list[Capabilities]:
    """Of every kind of machine that it may run on."""
    kinds = [each for each in Providers().chosen(recipe.compute) if not isinstance(each, HostProvider)]
    return [*(each.capabilities for each in kinds), *map(capabilities_at, recipe.compute.hosts)]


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
    others = tuple(name for name in compute.providers if name != HOST)
    return compute.model_copy(update={"providers": others, "hosts": ()})


def without_hosts(recipe: Recipe, purpose: str) -> Recipe:
    """For work that only rented machines, or this computer, can do."""
    compute = all_but_hosts(recipe.compute)
    if recipe.compute.providers and not compute.providers:
        raise InputError(f"{purpose} does not use compute.hosts. Name a cloud with --provider.")
    return recipe.model_copy(update={"compute": compute})
