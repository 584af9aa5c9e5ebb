"""What the providers of clusters have in common. A machine there is one job, which may get many allocations."""

import os
import threading
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from tenacity import Retrying, stop_after_attempt, wait_fixed

from orchestrator.providers import base, secrets
from orchestrator.providers.base import (
    CleanupIncomplete,
    LaunchError,
    LaunchResult,
    MachineJob,
    ProviderError,
    as_launch_errors,
)
from orchestrator.runs.records.machines import Machine, Presence, Sighting, Timeouts
from orchestrator.runs.records.offers import Capabilities, Offer, Queue
from orchestrator.runs.records.refusals import Scope
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.access import as_bucket
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.text.cleaning import Redactor

# This reason is shown only until the job's first heartbeat.
ALLOCATED = Sighting(Presence.WORKING, "it has its GPUs, and is being set up.")
_RELEASE_TRIES, _RELEASE_PAUSE_S = 3, 10.0


class ClusterRefusal(ProviderError):
    """The cluster answered, and will not do what was asked."""


def capabilities_at(usd_per_gpu_hour: float) -> Capabilities:
    """Returns the capabilities of a cluster's offers. A cluster counts as billed if the user has given it a price."""
    return Capabilities(billed=usd_per_gpu_hour > 0, owned=True, queued=True)


class ClusterProvider(base.Provider):
    """Submits a job and returns. The job then waits, installs, trains and goes on to further allocations by itself.

    Only planning needs a provider's settings. A machine's offer has all that is needed to find its job.
    """

    name: str
    secrets_kept_in: str  # This completes the plan's line about the secrets that the cluster gets.
    timeouts = Timeouts(probe_after_s=10.0, self_removal_s=0.0, unconfirmed_s=20.0)
    capabilities = capabilities_at(0.0)

    def __init__(self) -> None:
        self._machine_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._released: set[str] = set()
        self._searched: Sequence[Offer] = ()

    @property
    @abstractmethod
    def usd_per_gpu_hour(self) -> float: ...

    @abstractmethod
    def survey(self) -> base.PriceList:
        """Returns the cluster's offers, each for one node. Raises ProviderError if the cluster cannot be used."""

    @abstractmethod
    def submit(self, machine: Machine, job: MachineJob, env: dict[str, str]) -> None:
        """Hands the job to the cluster, with the secrets in `env`. Raises ClusterRefusal if it is not accepted."""

    @abstractmethod
    def look(self, machine: Machine) -> Sighting:
        """Returns the state of the machine's job. Raises ProviderError if the cluster does not answer."""

    @abstractmethod
    def remove(self, machine: Machine) -> bool:
        """Removes the job and all that came with it, and returns whether there was anything, once nothing is listed."""

    @abstractmethod
    def machine_names(self, offer: Offer) -> Iterable[str]:
        """Returns the names of the user's machines in the offer's place, of which a job or a file is left."""

    def offered_capabilities(self) -> list[Capabilities]:
        return [capabilities_at(self.usd_per_gpu_hour)]

    def accounts(self, wanted: Sequence[str]) -> base.Accounts:
        prices = self.offers(wanted)
        problems = {self.name: " ".join(prices.problems).removeprefix(f"Left out {self.name}: ")}
        places = list(dict.fromkeys(offer.place for offer in prices.offers))
        return base.Accounts(places, problems if prices.problems else {})

    def offers(self, names: Sequence[str]) -> base.PriceList:
        try:
            return self.survey()
        except ProviderError as error:
            return base.PriceList([], [f"Left out {self.name}: {error}"])

    def describe_secrets(self, spec: RunSpec, store: Store, detach: bool) -> list[str]:
        if not any(candidate.offer.provider == self.name for candidate in spec.candidates):
            return []
        names = list(secrets.worker_env(spec))
        if as_bucket(store):
            from orchestrator.credentials import worker_keys  # boto3 is slow to import.

            names.append(worker_keys.describe_key(store, spec, may_wait=True))
        return [f"To {self.name}, in {self.secrets_kept_in}: {'; '.join(names)}"] if names else []

    def handle(self, name: str, offer: Offer) -> dict[str, str]:
        return {}

    def launch(self, machine: Machine, job: MachineJob) -> LaunchResult:
        store, keys = open_store(job.store_url), None
        with as_launch_errors():
            self.look(machine)  # Nothing is submitted to a cluster that does not answer.
            env = secrets.worker_env(job.spec)
            if as_bucket(store):
                from orchestrator.credentials.worker_keys import WorkerKeys  # boto3 is slow to import.

                keys = WorkerKeys(store, job.spec, job.attempt or "", may_wait=True)
                env |= keys.env()
        job.confirm()
        if keys:
            with as_launch_errors():
                keys.register()
        with self._machine_locks[machine.name]:
            if machine.name in self._released:
                raise LaunchError("aborted", "It is no longer wanted.", never_asked=True)
            try:
                self.submit(machine, job, env)
            except ClusterRefusal as error:
                raise LaunchError("rejected", str(error)) from error
            except ProviderError as error:
                raise LaunchError("unknown", str(error), unconfirmed=True) from error
        return LaunchResult(machine.requested_at)

    def start(self, machine: Machine, job: MachineJob) -> None:
        raise LaunchError("rejected", "An allocation ends with its job, and takes no other.", scope=Scope())

    def inspect(self, machine: Machine) -> Sighting:
        try:
            presence, reason = self.look(machine)
            return Sighting(presence, Redactor(os.environ, ())(reason))  # The reason may be the end of a log.
        except ProviderError as error:
            return Sighting(Presence.UNREACHABLE, f"the cluster does not answer. {error}")

    def probe(self, machine: Machine) -> Presence:
        return self.inspect(machine).presence

    def release(self, machine: Machine) -> bool:
        """Raises CleanupIncomplete if the cluster does not answer, so that it cannot hold up the run for ever."""
        retrying = Retrying(stop=stop_after_attempt(_RELEASE_TRIES), wait=wait_fixed(_RELEASE_PAUSE_S), reraise=True)
        with self._machine_locks[machine.name]:
            self._released.add(machine.name)
            try:
                return retrying(self.remove, machine)
            except ProviderError as error:
                text = f"{machine.name} at {machine.offer.place} is not confirmed gone; `orch gc` tries again. {error}"
                raise CleanupIncomplete(text, found=True) from error

    def searching(self, offers: Sequence[Offer]) -> Self:
        self._searched = [offer for offer in offers if offer.provider == self.name]
        return self

    def find(self, prefix: str, warn: Callable[[str], None] = warnings.warn) -> list[Machine]:
        machines: dict[str, Machine] = {}
        for offer in {self.scope_of(offer): offer for offer in self._searched}.values():
            try:
                names = [name for name in self.machine_names(offer) if name.startswith(prefix)]
            except ProviderError as error:
                warn(f"{offer.place}: {error}")
                continue
            machines |= {name: Machine(name=name, offer=offer, requested_at=0) for name in names}
        return list(machines.values())

    def scope_of(self, offer: Offer) -> tuple[object, ...]:
        """Returns a value that is the same for all offers whose machines `machine_names` finds together."""
        return queue_of(offer).address, queue_of(offer).user, queue_of(offer).folder


def queue_of(offer: Offer) -> Queue:
    if offer.queue is None:
        raise ProviderError(f"The record of {offer} does not say how to reach its cluster.")
    return offer.queue
