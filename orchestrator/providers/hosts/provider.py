"""Provides machines on the user's own hosts, and turns each host's GPUs into offers.

A machine here is a host allocation: some GPUs, a folder and a tree of processes.
"""

import base64
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenacity import Retrying, retry_if_not_exception_type, stop_after_attempt, stop_after_delay, wait_fixed

from orchestrator.messages.errors import InputError
from orchestrator.messages.units import duration, list_some
from orchestrator.providers import base, job_bundle, secrets
from orchestrator.providers.base import (
    CleanupIncomplete,
    LaunchError,
    LaunchResult,
    MachineJob,
    ProviderError,
    as_launch_errors,
)
from orchestrator.providers.hosts import connection
from orchestrator.providers.hosts.connection import HostRefusal, call_agent
from orchestrator.recipe.schema import Compute, OwnHost, Recipe
from orchestrator.runs.records.machines import Machine, Presence, Timeouts
from orchestrator.runs.records.offers import HOST, Capabilities, HostAllocation, Offer
from orchestrator.runs.records.refusals import Scope
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.system import ports
from orchestrator.system.gpus import find_gpu, parse_name
from orchestrator.system.threads import in_background
from orchestrator.text.cleaning import Redactor

_SETUP_TIMEOUT_S = 3600.0
# The pause between polls grows from the first value to the second. Each poll is a login, and a firewall may ban a
# client that logs in too often.
_POLL_RANGE_S = (0.5, 10.0)


class HostProvider(base.Provider):
    """Runs jobs on the hosts in `compute.hosts`.

    Only planning needs `hosts`. A machine's offer has the host's address as its `region`.
    """

    timeouts = Timeouts(self_removal_s=0.0, unconfirmed_s=20.0)
    capabilities = Capabilities(billed=False, owned=True)  # An offer is billed where the user gives its host a price.

    def __init__(self, hosts: Sequence[OwnHost] = ()) -> None:
        self._hosts = hosts
        self._machine_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._released: set[str] = set()

    def for_recipe(self, compute: Compute, *, is_named: bool) -> "HostProvider | None":
        if is_named and not compute.hosts:
            raise InputError("The provider `host` stands for compute.hosts, and that names none. Add [me@box] there.")
        return HostProvider(compute.hosts) if compute.hosts else None

    def offered_capabilities(self) -> list[Capabilities]:
        return [capabilities_at(host) for host in self._hosts]

    def needs(self, recipe: Recipe | None) -> list[base.RequiredSoftware]:
        return [base.RequiredSoftware("Using compute.hosts", "", (), programs=["ssh"])]

    def accounts(self, wanted: Sequence[str]) -> base.Accounts:
        offers, problems = self._survey()
        return base.Accounts(list(dict.fromkeys(offer.region for offer in offers)), problems)

    def offers(self, names: Sequence[str]) -> base.PriceList:
        offers, problems = self._survey()
        return base.PriceList(offers, [f"Left out {address}: {problem}" for address, problem in problems.items()])

    def _survey(self) -> tuple[list[Offer], dict[str, str]]:
        """Surveys all hosts in parallel. Returns their offers, and the problem of each unusable host by its address."""
        offers, problems = list[Offer](), {}
        for address, answer in {host.address: in_background(offers_at, host) for host in self._hosts}.items():
            try:
                offers += answer.result()
            except ProviderError as error:
                problems[address] = str(error)
        return offers, problems

    def terms(self, name: str) -> base.Terms:
        return base.Terms(spot=False, multi_node=False, images=False)

    def describe_secrets(self, spec: RunSpec, store: Store, detach: bool) -> list[str]:
        if not (
            addresses := dict.fromkeys(
                candidate.offer.region for candidate in spec.candidates if candidate.offer.allocation
            )
        ):
            return []
        from orchestrator.credentials import worker_keys  # boto3 is slow to import.

        description = "; ".join([*secrets.worker_env(spec), worker_keys.describe_key(store, spec)])
        return [f"To {', '.join(addresses)}, in the job's environment and not on the disk: {description}"]

    def handle(self, name: str, offer: Offer) -> dict[str, str]:
        return {}

    def launch(self, machine: Machine, job: MachineJob) -> LaunchResult:
        try:
            _call_agent(machine, "look")
        except ProviderError as error:
            raise LaunchError("unknown", str(error), never_asked=True) from error
        began_at = job.clock.now()
        self._start_job(machine, job)
        job.on_created(began_at, None)
        _await_worker(machine, job, began_at)
        return LaunchResult(began_at)

    def start(self, machine: Machine, job: MachineJob) -> None:
        self._start_job(machine, job)
        _await_worker(machine, job, machine.began_at)

    def _start_job(self, machine: Machine, job: MachineJob) -> None:
        """Sends the job's bundle and secrets to the host agent, which claims GPUs and begins the set-up."""
        from orchestrator.credentials.worker_keys import WorkerKeys  # boto3 is slow to import.

        store, offer = open_store(job.store_url), machine.offer
        keys = WorkerKeys(store, job.spec, job.attempt or "")
        with as_launch_errors():
            env = keys.env() | secrets.worker_env(job.spec)
        candidate = next((planned for planned in job.spec.candidates if planned.offer.key == offer.key), None)
        least_gib = (candidate and candidate.peak_gib_per_gpu) or 0.0
        request = {
            "wanted": {
                "uuids": offer.allocation and offer.allocation.gpu_uuids,
                "count": offer.gpu_count,
                "least_gib": least_gib,
            },
            "archive": base64.b64encode(job_bundle.pack_guest_bundle(job)).decode(),
            "secrets": env,
        }
        job.confirm()
        with as_launch_errors():
            keys.register()
        with self._machine_locks[machine.name]:
            if machine.name in self._released:
                raise LaunchError("aborted", "It is no longer wanted.", never_asked=True)
            try:
                busy = _call_agent(machine, "start", **request)["busy"]
            except ProviderError as error:
                raise LaunchError(
                    "rejected" if isinstance(error, HostRefusal) else "unknown", str(error), unconfirmed=True
                ) from error
        if busy:
            raise LaunchError("capacity", "Its GPUs are busy.", never_asked=True)

    def tunnel(self, machine: Machine, port: int) -> list[str] | None:
        forward = f"-L{ports.HOST}:{port}:{ports.HOST}:{ports.shared_host_port(machine.name)}"
        return connection.unattended_ssh(machine.offer.region, "-N", "-oControlPath=none", forward)

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        return connection.ssh(machine.offer.region, "-t" if terminal else "-T")

    def probe(self, machine: Machine) -> Presence:
        try:
            status = _call_agent(machine, "look")
        except ProviderError:
            return Presence.UNREACHABLE
        return Presence.WORKING if status["running"] else Presence.IDLE if status["exists"] else Presence.GONE

    def release(self, machine: Machine) -> bool:
        """Kills the job and removes its folder. The host itself keeps running.

        Raises CleanupIncomplete if the host does not answer, so that it cannot hold up the run for ever.
        """
        with self._machine_locks[machine.name]:
            self._released.add(machine.name)
            try:
                return bool(Retrying(stop=stop_after_attempt(2), reraise=True)(_call_agent, machine, "stop")["found"])
            except ProviderError as error:
                raise CleanupIncomplete(f"{machine.offer.region} could not be cleared. {error}", found=False) from error

    def find(self, prefix: str, warn: Callable[[str], None] = warnings.warn) -> list[Machine]:
        """Returns nothing, since hosts cannot be listed, and nothing that is left on a host costs money."""
        return []


def _call_agent(machine: Machine, action: str, **arguments: object) -> dict[str, Any]:
    folder = machine.offer.allocation.folder if machine.offer.allocation else "~"
    return connection.call_agent(machine.offer.region, action, folder=folder, machine=machine.name, **arguments)


def _await_worker(machine: Machine, job: MachineJob, billed_from: float) -> None:
    """Waits for the set-up to end and the worker to start.

    A failed set-up is reported as "bad_host", since it says nothing about any other machine.
    """
    with_retries = Retrying(
        retry=retry_if_not_exception_type(HostRefusal),
        stop=stop_after_delay(HostProvider.timeouts.lost_after_s),
        wait=wait_fixed(_POLL_RANGE_S[1]),
        reraise=True,
    )
    began_at = time.monotonic()
    while (elapsed_s := time.monotonic() - began_at) < _SETUP_TIMEOUT_S:
        time.sleep(min(max(_POLL_RANGE_S[0], elapsed_s / 3), _POLL_RANGE_S[1]))
        try:
            status = with_retries(_call_agent, machine, "look")
        except ProviderError as error:
            raise LaunchError("unknown", str(error), billed_from=billed_from) from error
        if status["started"]:
            return
        if not status["running"]:
            log_tail = Redactor(os.environ, job.spec.recipe.secrets)(status["log_tail"].strip())
            scope = Scope(region=machine.offer.region) if log_tail else None
            raise LaunchError(
                "bad_host", f"Its set-up ended early. {log_tail}".strip(), scope=scope, billed_from=billed_from
            )
    raise LaunchError("bad_host", f"Its set-up took over {duration(_SETUP_TIMEOUT_S)}.", billed_from=billed_from)


def capabilities_at(host: OwnHost) -> Capabilities:
    """Returns the capabilities of a host's offers. A host counts as billed if the user has given it a price."""
    return Capabilities(billed=host.usd_per_hour > 0, owned=True)


def offers_at(host: OwnHost) -> list[Offer]:
    """Surveys a host over SSH, and returns its offers. Raises ProviderError if the host cannot be used.

    Each offer has GPUs of one model. Busy GPUs are offered too, since they may become free.
    """
    survey = call_agent(host.address, "survey", folder=host.folder)
    if absent := sorted(set(host.devices) - {gpu["index"] for gpu in survey["gpus"]}):
        present = list_some([str(gpu["index"]) for gpu in survey["gpus"]], 16)
        raise HostRefusal(f"`devices` names GPU {absent[0]}, but it has only {present}.")
    gpus_by_model = defaultdict(list)
    for gpu in survey["gpus"]:
        if not host.devices or gpu["index"] in host.devices:
            gpus_by_model[gpu["name"]].append(gpu)
    return [offer for gpus in gpus_by_model.values() for offer in _offers_for_model(host, survey, gpus)]


def _offers_for_model(host: OwnHost, survey: dict[str, Any], gpus: list[dict[str, Any]]) -> Iterator[Offer]:
    """Yields an offer for each useful number of these GPUs, which are all of one model."""
    name, free_gib = gpus[0]["name"], sorted((gpu["free_gib"] for gpu in gpus if not gpu["busy"]), reverse=True)
    known_gpu = find_gpu(name)
    for count in sorted({count for count in (1, 2, 4, 8, len(free_gib), len(gpus)) if 0 < count <= len(gpus)}):
        busy = count > len(free_gib)
        yield Offer(
            provider=HOST,
            region=host.address,
            gpu=known_gpu.name if known_gpu else parse_name(name).model,
            gpu_count=count,
            usd_per_hour=host.usd_per_hour,
            vcpus=survey["cores"],
            ram_gib=survey["ram_gib" if busy else "free_ram_gib"],
            capabilities=capabilities_at(host),
            allocation=HostAllocation(
                folder=host.folder,
                gpu_uuids=tuple(gpu["uuid"] for gpu in gpus),
                gpu_gib=min(gpu["gib"] for gpu in gpus) if busy else free_gib[count - 1],
                capability=gpus[0]["capability"],
                driver=gpus[0]["driver"],
                disk_gb=survey["disk_gb"],
                models=tuple(name.removeprefix("models--").replace("--", "/") for name in survey["models"]),
                has_packages=survey["has_packages"],
                has_compiler=survey["has_compiler"],
                busy=busy,
            ),
        )
