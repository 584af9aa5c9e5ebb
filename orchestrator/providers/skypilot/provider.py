"""Rents machines from clouds. SkyPilot provisions them, and each cloud's own listing decides whether they exist."""

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tenacity import Retrying, stop_after_attempt, wait_fixed

from orchestrator.messages.errors import require_extra
from orchestrator.pricing import disks, spot
from orchestrator.providers.base import (
    Accounts,
    CleanupIncomplete,
    LaunchError,
    LaunchResult,
    MachineJob,
    PermissionCheck,
    PriceList,
    Provider,
    ProviderError,
    RequiredSoftware,
    Terms,
)
from orchestrator.providers.skypilot import (
    accounts,
    availability,
    catalog,
    identities,
    inspection,
    listing,
    machine_options,
    outbox,
    quotes,
    remote,
    sdk,
    secrets,
)
from orchestrator.providers.skypilot.bundle import IDLE_S
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.providers.skypilot.machine_launch import MachineLaunch, cancel_requests
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.records.machines import Machine, Presence, Timeouts
from orchestrator.runs.records.offers import RENTED, Offer
from orchestrator.runs.records.refusals import Scope
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_background

_CONFIRM_TIMEOUT_S = 60
_TIDY_WAIT_S = 5


class SkyPilotProvider(Provider):
    """Serves every cloud in `CLOUDS`. See `Provider` for what each method must do."""

    timeouts = Timeouts(self_removal_s=IDLE_S)
    capabilities = RENTED

    def __init__(self) -> None:
        self._launches: dict[str, MachineLaunch] = {}

    def for_recipe(self, compute: Compute, *, is_named: bool) -> "SkyPilotProvider | None":
        """Also serves a recipe that names no provider. If that recipe has own machines, some cloud must be set up."""
        has_own = compute.hosts or compute.slurm or compute.kubernetes
        is_implied = not compute.providers and (not has_own or accounts.is_any_cloud_set_up())
        return self if is_named or is_implied else None

    def require_installed(self) -> None:
        require_extra("cloud", "sky", "Managing rented machines")

    def needs(self, recipe: Recipe | None) -> list[RequiredSoftware]:
        return [RequiredSoftware("Renting machines", "cloud", ["sky"], programs=["ssh", "rsync"])]

    def accounts(self, wanted: Sequence[str]) -> Accounts:
        return accounts.ready_providers(wanted)

    def offers(self, names: Sequence[str]) -> PriceList:
        price_list = catalog.list_offers(names)
        return PriceList(availability.in_enabled_zones(price_list.offers), price_list.problems)

    def supervisor_offers(self, names: Sequence[str], allowed: Callable[[Offer], bool]) -> list[Offer]:
        offers = availability.in_stock(
            availability.in_enabled_zones(list(filter(allowed, catalog.supervisor_machines(names))))
        )
        return [disks.with_disk(offer, 0, None) for offer in catalog.shortlist(offers)]

    def policies(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        return identities.policies(names)

    def check_permissions(self, names: Sequence[str]) -> list[PermissionCheck]:
        return identities.check_permissions(names)

    def cpu_offers(self, names: Sequence[str], disk_gb: int) -> list[Offer]:
        offers = [
            offer for offer in catalog.usable_machines(names) if not offer.gpu and disk_gb <= disks.max_disk_gb(offer)
        ]
        return availability.in_enabled_zones(
            [offer for offer in offers if not self.terms(offer.provider).exclusion_reason]
        )

    def terms(self, name: str) -> Terms:
        """Returns the cloud's terms. A name from a user's price file has no limits, since nothing is rented from it."""
        return CLOUDS[name].terms if name in CLOUDS else Terms()

    def describe_secrets(self, spec: RunSpec, store: Store, detach: bool) -> list[str]:
        return secrets.describe_secrets(spec, store, detach)

    def warm_up(self) -> None:
        """Starts SkyPilot's server, so that it is up by the first launch."""
        in_background(sdk.start_server)

    def handle(self, name: str, offer: Offer) -> dict[str, str]:
        return {"name": listing.name_at_provider(name, offer.provider)}

    def launch(self, machine: Machine, job: MachineJob) -> LaunchResult:
        if why := self.terms(
            machine.offer.provider
        ).exclusion_reason:  # A stored run may have candidates at such a cloud.
            raise LaunchError("rejected", why, scope=Scope(), never_asked=True)
        launch = self._launches[machine.name] = MachineLaunch(machine, job)
        return launch.make_machine()

    def start(self, machine: Machine, job: MachineJob) -> None:
        launch = self._launches[machine.name] = MachineLaunch(machine, job)
        launch.reuse_machine()

    def price(self, machine: Machine) -> float | None:
        nodes = [] if machine.gone_at else listing.list_nodes(machine, priced=True)
        price = inspection.price_of(machine.offer, nodes)
        if not price and spot.movement_of(machine.offer):
            price = quotes.spot_price(machine.offer)
        if not (price or nodes):
            raise ProviderError(f"{machine.offer.provider} no longer lists {machine.name}.")
        return price

    def price_history(self, machine: Machine, since: float) -> list[tuple[float, float]]:
        return quotes.spot_history(machine.offer, since)

    def quotes(self, offers: Sequence[Offer]) -> list[Offer]:
        return quotes.quotes(offers)

    def fast_network_gb_s(self, offer: Offer) -> float | None:
        return machine_options.fast_network_gb_s(offer)

    def tunnel(self, machine: Machine, port: int) -> list[str] | None:
        return remote.tunnel(machine, port)

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        return remote.login(machine, node, terminal=terminal)

    def probe(self, machine: Machine) -> Presence:
        ssh_check = in_background(lambda: remote.ssh_responds(machine))
        try:
            nodes = listing.list_nodes(machine)
        except ProviderError:
            pass  # The machine itself may still answer.
        else:
            if not nodes:
                return Presence.GONE
            if not all(node.up for node in nodes) or len(nodes) < machine.offer.nodes:
                return Presence.STOPPED
        if not ssh_check.result():
            return Presence.UNREACHABLE
        return Presence.IDLE if remote.job_has_ended(machine) else Presence.WORKING

    def release(self, machine: Machine) -> bool:
        if launch := self._launches.get(machine.name):
            launch.abort()
        elif "ssh" not in machine.handle:
            # The launch never finished, and SkyPilot's server may go on with it after its supervisor has gone.
            cancel_requests(machine.name)
            outbox.clear(machine.name)
        existed = _may_be_listed(machine)
        if existed:
            listing.delete_nodes(machine)
            _confirm_gone(machine)
        # SkyPilot is still starting its own services on the machine, and will create nothing more.
        if outbox.exists(machine.name):
            with contextlib.suppress(ProviderError):
                cancel_requests(machine.name)
            outbox.clear(machine.name)
        try:
            Retrying(stop=stop_after_attempt(3), wait=wait_fixed(_TIDY_WAIT_S), reraise=True)(
                listing.remove_attached_resources, machine
            )
        except ProviderError as error:
            raise CleanupIncomplete(str(error), existed) from error
        finally:
            self._forget(machine)
        return existed

    def _forget(self, machine: Machine) -> None:
        """Drops this process's record of the launch, and SkyPilot's record of the cluster."""
        self._launches.pop(machine.name, None)
        if listing.known_cluster(machine.name):
            sdk.load().global_user_state.remove_cluster(machine.name, terminate=True)

    def find(self, prefix: str, warn: Callable[[str], None] = warnings.warn) -> list[Machine]:
        return listing.find_machines(prefix, warn)


def _may_be_listed(machine: Machine) -> bool:
    """Returns whether the provider lists the machine, or might.

    SkyPilot's listing fails on a state that it does not know, such as Nebius's ERROR, while its deletion still works.
    """
    try:
        return bool(listing.list_nodes(machine))
    except ProviderError as error:
        if type(error.__cause__).__name__ in ("KeyError", "ClusterStatusFetchingError"):
            return True
        raise


def _confirm_gone(machine: Machine) -> None:
    give_up_at = time.monotonic() + _CONFIRM_TIMEOUT_S
    while listing.list_nodes(machine):
        if time.monotonic() > give_up_at:
            raise ProviderError(f"{machine.offer.provider} still lists {machine.name}.")
        time.sleep(2)
