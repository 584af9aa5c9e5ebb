"""Machines that the providers list under a store's name, and that are on no run's books."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.providers.base import LeftBehind, Provider, ProviderError
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import load_state, may_lack_machines, run_names
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import attempt_ids, attempt_token
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.store_identity import address_prefix, own_prefixes, prefix_of
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import in_background

_PATIENCE_S, _RETRY_S = 300.0, 10.0


@dataclass
class Census:
    statuses: list[Status] = field(default_factory=list)
    unsure: dict[str, str] = field(default_factory=dict)  # Runs that may have more than their books say -> why.
    unclaimed: list[tuple[Provider, Machine]] = field(default_factory=list)  # They may be this store's, or another's.


def take_census(store: Store) -> Census:
    census = Census()
    for run in run_names(store):
        with suppress(InputError):  # A folder that is not a run.
            try:
                census.statuses.append(status := read_status(store, run))
                if may_lack_machines(store, status.state):
                    census.unsure[run] = f"some of its events are lost. `orch cancel {run}` stops it all the same."
            except (codec.NewerFormat, StoreError) as error:
                census.unsure[run] = str(error)
    return census


def find_orphans(store: Store, warn: Callable[[str], None]) -> tuple[list[tuple[Provider, Machine]], Census]:
    """Returns this store's machines that are on no books. They are strays only if no run's books are unsure.

    A machine that is named as before a copy or a move, or as orch 0.1.0 named it, may be another store's. It counts as
    this store's only if a record here has its random token. Otherwise it is among the census's `unclaimed`.
    """
    census, own = take_census(store), own_prefixes(store)
    if not store.url.startswith("s3://"):  # Its machines are on this computer, where no other store has its path.
        own.append(address_prefix(store))
    doubtful = {address_prefix(store), *(prefix_of(machine.name) for machine in _machines(store, census))} - {*own, ""}
    listed = listed_machines(store, warn, Providers(), [*own, *doubtful])
    if listed:  # A machine is on the books before it exists, so whatever was listed is in what is read now.
        census = take_census(store)
    machines = _machines(store, census)
    booked = {machine.name for machine in machines if machine.gone_at is None}
    unbooked = [each for each in listed if each[1].name not in booked]
    if unconfirmed := [each for each in unbooked if prefix_of(each[1].name) in doubtful]:
        ended = {machine.name for machine in machines if not machine.passed_to}
        tokens = {attempt_token(each) for run in _stopped_runs(census) for each in attempt_ids(store, run)}
        passed = {machine.name for machine in machines if machine.passed_to}
        census.unclaimed = [
            (provider, machine)
            for provider, machine in unconfirmed
            if machine.name not in ended and (machine.name in passed or machine.name[-6:] not in tokens)
        ]
    return [each for each in unbooked if each not in census.unclaimed], census


def _machines(store: Store, census: Census) -> list[Machine]:
    machines = [machine for status in census.statuses for machine in status.state.machines]
    # A sweep may have passed a machine on between the readings of its two owners.
    takers = {machine.passed_to for machine in machines if machine.passed_to} - census.unsure.keys()
    while takers:
        fresh = [m for m in load_state(store, takers.pop()).machines if m not in machines]
        machines, takers = machines + fresh, takers | {machine.passed_to for machine in fresh if machine.passed_to}
    return machines


def _stopped_runs(census: Census) -> list[str]:
    return [status.state.run for status in census.statuses if status.state.finished]


def unclaimed_advice(store: Store, machine: Machine) -> str:
    return (
        f"{machine.name} at {machine.offer.place} may still be billing. It is in none of this store's records, and its "
        "name also fits another store: the original of a copy, or a bucket of the same name that orch 0.1.0 uses. "
        f"If it is this store's, delete it with `orch gc --machine {machine.name} --store {shlex.quote(store.url)}`."
    )


def release_recorded(store: Store, state: RunState, refusal: StoreError) -> NoReturn:
    """Releases a run's machines although its store takes no record of that, and raises an error that says so."""
    machines = state.live_machines
    release_orphans(store, [(Providers().of(machine.offer), machine) for machine in machines])
    gone = f"Its machines are gone ({', '.join(each.name for each in machines)})" if machines else "It has no machine"
    raise OrchError(
        f"{gone}, but the store cannot record that {state.run} has stopped. {refusal} "
        f"Then run `orch cancel {state.run}`, or remove the run with `orch delete {state.run}`."
    ) from refusal


def release_orphans(store: Store, unbooked: Sequence[tuple[Provider, Machine]]) -> None:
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
    store: Store, warn: Callable[[str], None], providers: Providers, prefixes: Sequence[str]
) -> list[tuple[Provider, Machine]]:
    # One search of an account finds the machines of every prefix.
    listed, shared_start = [], os.path.commonprefix(prefixes)  # noqa: RUF071
    try:
        for provider in providers:
            if store.url.startswith("s3://") or not provider.capabilities.remote:
                found = provider.find(shared_start, lambda why: warn(f"Not searched for stray machines: {why}"))
                listed += [(provider, machine) for machine in found if machine.name.startswith(tuple(prefixes))]
    except OrchError as error:
        warn(f"The providers were not searched for stray machines: {error}")
    return listed
