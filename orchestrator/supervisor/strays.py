"""Machines that the providers list under a store's name, and that are on no run's books."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from orchestrator.background import in_background
from orchestrator.errors import InputError, OrchError
from orchestrator.providers.base import LeftBehind, Provider, ProviderError
from orchestrator.providers.registry import Providers
from orchestrator.runs.books.journal import load_state, may_lack_machines, run_names
from orchestrator.runs.books.status import Status, read_status
from orchestrator.runs.records import Machine, codec
from orchestrator.runs.store import Store
from orchestrator.supervisor.fleet import machine_prefix

_PATIENCE_S, _RETRY_S = 300.0, 10.0


@dataclass
class Census:
    statuses: list[Status] = field(default_factory=list)
    unsure: dict[str, str] = field(default_factory=dict)  # Runs that may have more than their books say -> why.


def take_census(store: Store) -> Census:
    census = Census()
    for run in run_names(store):
        with suppress(InputError):  # A folder that is not a run.
            try:
                census.statuses.append(status := read_status(store, run))
            except codec.NewerFormat as error:
                census.unsure[run] = str(error)
                continue
            if may_lack_machines(store, status.state):
                census.unsure[run] = f"some of its events are lost. `orch cancel {run}` stops it all the same."
    return census


def find_unbooked(store: Store, warn: Callable[[str], None]) -> tuple[list[tuple[Provider, Machine]], Census]:
    """They are strays only if no run's books are unsure."""
    # Providers first: a machine is on the books before it exists, so whatever they list is in what is read next.
    listed, census = listed_machines(store, warn, Providers(), machine_prefix(store)), take_census(store)
    machines = [machine for status in census.statuses for machine in status.state.machines]
    # A sweep may have passed a machine on between the readings of its two owners.
    takers = {machine.passed_to for machine in machines if machine.passed_to}
    while takers:
        fresh = [m for m in load_state(store, takers.pop()).machines if m not in machines]
        machines, takers = machines + fresh, takers | {machine.passed_to for machine in fresh if machine.passed_to}
    booked = {machine.name for machine in machines if machine.gone_at is None}
    return [(provider, machine) for provider, machine in listed if machine.name not in booked], census


def release_unbooked(store: Store, unbooked: Sequence[tuple[Provider, Machine]]) -> None:
    """Returns once all are confirmed gone. No books will tell of one that stays, so the error names each."""
    releases = [(machine, in_background(_release, provider, machine)) for provider, machine in unbooked]
    problems = []
    for machine, release in releases:
        if isinstance(error := release.exception(), LeftBehind):
            problems.append(f"{error} Remove that by hand, since it may be billed.")
        elif error:
            problems.append(
                f"{machine.name} at {machine.offer.place} may still be billing: {error}\n"
                f"Try again with `orch gc --store {shlex.quote(store.url)}`, or delete it at the provider."
            )
    if problems:
        raise OrchError("\n".join(problems))


def _release(provider: Provider, machine: Machine) -> None:
    """Verda, for one, refuses to delete a machine that is still starting."""
    refused = retry_if_exception(lambda error: isinstance(error, ProviderError) and not isinstance(error, LeftBehind))
    retrying = Retrying(retry=refused, stop=stop_after_delay(_PATIENCE_S), wait=wait_fixed(_RETRY_S), reraise=True)
    retrying(provider.release, machine)


def listed_machines(
    store: Store, warn: Callable[[str], None], providers: Providers, prefix: str
) -> list[tuple[Provider, Machine]]:
    listed = []
    try:
        for provider in (providers.here, providers.clouds):
            if store.url.startswith("s3://") or not provider.traits.remote:
                found = provider.find(prefix, lambda why: warn(f"Not searched for stray machines: {why}"))
                listed += [(provider, machine) for machine in found]
    except OrchError as error:
        warn(f"The providers were not searched for stray machines: {error}")
    return listed
