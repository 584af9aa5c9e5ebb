"""Lists the kinds of provider, and finds the providers that a name, an offer or a recipe refers to."""

from collections.abc import Iterable, Iterator

from orchestrator.messages.errors import InputError
from orchestrator.providers.base import Provider
from orchestrator.providers.clusters.kubernetes.provider import KubernetesProvider
from orchestrator.providers.clusters.slurm.provider import SlurmProvider
from orchestrator.providers.hosts.provider import HostProvider
from orchestrator.providers.local import LocalProvider
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.records.offers import HOST, KUBERNETES, LOCAL, SLURM, Capabilities, Offer

# A name in `compute.providers` or `--provider` picks its kind here. Every other name is one of SkyPilot's clouds.
ANY_OTHER_NAME = "*"
PROVIDER_KINDS: dict[str, type[Provider]] = {
    HOST: HostProvider,
    SLURM: SlurmProvider,
    KUBERNETES: KubernetesProvider,
    LOCAL: LocalProvider,
    ANY_OTHER_NAME: SkyPilotProvider,
}


class Providers:
    """Holds one provider of each kind, since a provider remembers its launches.

    If `only` is given, as in tests and simulations, it stands in for every kind.
    """

    def __init__(self, only: Provider | None = None) -> None:
        self._by_name = {name: only or kind() for name, kind in PROVIDER_KINDS.items()}
        self._only = only

    def __iter__(self) -> Iterator[Provider]:
        return iter(dict.fromkeys(self._by_name.values()))

    @property
    def local(self) -> Provider:
        """The provider that runs jobs on this computer."""
        return self._by_name[LOCAL]

    def named(self, name: str) -> Provider:
        return self._by_name.get(name, self._by_name[ANY_OTHER_NAME])

    def of(self, offer: Offer) -> Provider:
        """Returns the provider of this offer. Raises OrchError if a library that it needs is not installed."""
        provider = self.named(offer.provider)
        if not self._only:
            provider.require_installed()  # Otherwise a deletion would be retried for ever.
        return provider

    def group_by_kind(self, names: Iterable[str]) -> dict[Provider, list[str]]:
        """Groups the names by the provider that serves them."""
        names_by_provider: dict[Provider, list[str]] = {}
        for name in dict.fromkeys(names):
            names_by_provider.setdefault(self.named(name), []).append(name)
        return names_by_provider

    def chosen(self, compute: Compute) -> dict[Provider, list[str]]:
        """Returns the providers that a recipe may run on, each with the names that the recipe gives for it."""
        names_by_provider = self.group_by_kind(compute.providers)
        return {
            configured: names_by_provider.get(provider, [])
            for provider in self
            if (configured := provider.for_recipe(compute, is_named=provider in names_by_provider))
        }


def capabilities_of(recipe: Recipe) -> list[Capabilities]:
    """Returns the capabilities of every kind of machine that the recipe may run on."""
    return [
        capabilities
        for provider in Providers().chosen(recipe.compute)
        for capabilities in provider.offered_capabilities()
    ]


def names_in_flag(provider: str | None) -> list[str]:
    """Returns the names in the value of `--provider`, which are separated by commas or spaces."""
    return (provider or "").lower().replace(",", " ").split()


def limit_to_flag(compute: Compute, provider: str | None) -> Compute:
    """Returns `compute`, limited to what `--provider` names. The own hosts are dropped unless it names `host`."""
    if not (names := names_in_flag(provider)):
        return compute
    return compute.model_copy(update={"providers": tuple(names), "hosts": compute.hosts if HOST in names else ()})


def with_provider(recipe: Recipe, provider: str | None) -> Recipe:
    """Returns the recipe, limited to what `--provider` names. It is unchanged if the flag was not given."""
    return (
        recipe.model_copy(update={"compute": limit_to_flag(recipe.compute, provider)})
        if names_in_flag(provider)
        else recipe
    )


def compute_without_hosts(compute: Compute) -> Compute:
    providers = Providers()
    others = tuple(name for name in compute.providers if not providers.named(name).capabilities.shared)
    return compute.model_copy(update={"providers": others, "hosts": (), "slurm": None, "kubernetes": None})


def without_hosts(recipe: Recipe, purpose: str) -> Recipe:
    """Returns the recipe without its own hosts and clusters, for work that they cannot do.

    Raises InputError, whose message begins with `purpose`, if the recipe names no other provider than those.
    """
    compute = compute_without_hosts(recipe.compute)
    if recipe.compute.providers and not compute.providers:
        raise InputError(f"{purpose} does not use your own hosts or clusters. Name a cloud with --provider.")
    return recipe.model_copy(update={"compute": compute})
