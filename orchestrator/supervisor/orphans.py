"""Finds and deletes orphans: machines that a provider lists under a store's prefix, but that no run has recorded."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.providers.base import CleanupIncomplete, Provider, ProviderError
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import load_state, may_have_unrecorded_machines, run_names
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import attempt_ids, attempt_token
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.store_identity import address_prefix, own_prefixes, prefix_of
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import in_background

_RETRY_TIMEOUT_S, _RETRY_S = 300.0, 10.0


@dataclass
class Census:
    """What is known about all the runs of a store, from which orphans can be told apart."""

    statuses: list[Status] = field(default_factory=list)
    # This maps each run that may have more machines than its state shows to the reason.
    incomplete_runs: dict[str, str] = field(default_factory=dict)
    # These unrecorded machines may belong to this store or to another.
    unclaimed: list[tuple[Provider, Machine]] = field(default_factory=list)


def take_census(store: Store) -> Census:
    census = Census()
    for run in run_names(store):
        with suppress(InputError):  # The folder is not a run.
            try:
                census.statuses.append(status := read_status(store, run))
                if may_have_unrecorded_machines(store, status.state):
                    census.incomplete_runs[run] = (
                        f"some of its events are lost. `orch cancel {run}` stops it all the same."
                    )
            except (codec.NewerFormat, StoreError) as error:
                census.incomplete_runs[run] = str(error)
    return census


def find_orphans(store: Store, warn: Callable[[str], None]) -> tuple[list[tuple[Provider, Machine]], Census]:
    """Returns this store's machines that no run has recorded, and the census on which that rests.

    They are certain to be orphans only if the census has no `incomplete_runs`.

    A machine whose prefix dates from before a copy or a move of the store, or from orch 0.1.0, may be another store's.
    It counts as this store's only if a record here has its random token. Otherwise it is among the census's
    `unclaimed`.
    """
    census, certain_prefixes = take_census(store), own_prefixes(store)
    # A folder's machines run on this computer, where no other store has its path.
    if not store.url.startswith("s3://"):
        certain_prefixes.append(address_prefix(store))
    ambiguous_prefixes = {
        address_prefix(store),
        *(prefix_of(machine.name) for machine in _recorded_machines(store, census)),
    } - {*certain_prefixes, ""}
    offers = [candidate.offer for status in census.statuses for candidate in status.spec.candidates]
    offers += [machine.offer for status in census.statuses for machine in status.state.machines]
    listed = listed_machines(store, warn, Providers(), [*certain_prefixes, *ambiguous_prefixes], offers)
    if listed:  # A machine is recorded before it exists, so a census after the listing has all that were listed.
        census = take_census(store)
    machines = _recorded_machines(store, census)
    recorded = {machine.name for machine in machines if machine.is_live}
    unrecorded = [(provider, machine) for provider, machine in listed if machine.name not in recorded]
    if ambiguous := [
        (provider, machine) for provider, machine in unrecorded if prefix_of(machine.name) in ambiguous_prefixes
    ]:
        ended = {machine.name for machine in machines if not machine.passed_to}
        tokens = {attempt_token(attempt) for run in _finished_runs(census) for attempt in attempt_ids(store, run)}
        transferred = {machine.name for machine in machines if machine.passed_to}
        census.unclaimed = [
            (provider, machine)
            for provider, machine in ambiguous
            if machine.name not in ended and (machine.name in transferred or machine.name[-6:] not in tokens)
        ]
    return [entry for entry in unrecorded if entry not in census.unclaimed], census


def _recorded_machines(store: Store, census: Census) -> list[Machine]:
    """Returns the machines that the census's runs have recorded."""
    machines = [machine for status in census.statuses for machine in status.state.machines]
    # A sweep may have transferred a machine between the reads of its two owners, so each receiver is read again.
    receivers = {machine.passed_to for machine in machines if machine.passed_to} - census.incomplete_runs.keys()
    while receivers:
        fresh = [machine for machine in load_state(store, receivers.pop()).machines if machine not in machines]
        machines, receivers = (
            machines + fresh,
            receivers | {machine.passed_to for machine in fresh if machine.passed_to},
        )
    return machines


def _finished_runs(census: Census) -> list[str]:
    return [status.state.run for status in census.statuses if status.state.finished]


def unclaimed_advice(store: Store, machine: Machine) -> str:
    return (
        f"{machine.name} at {machine.offer.place} may still be billing. It is in none of this store's records, and its "
        "name also fits another store: the original of a copy, or a bucket of the same name that orch 0.1.0 uses. "
        f"If it is this store's, delete it with `orch gc --machine {machine.name} --store {shlex.quote(store.url)}`."
    )


def release_recorded(store: Store, state: RunState, refusal: StoreError) -> NoReturn:
    """Releases a run's machines although its store cannot record that, and raises an error that says so."""
    machines = state.live_machines
    release_orphans(store, [(Providers().of(machine.offer), machine) for machine in machines])
    gone = (
        f"Its machines are gone ({', '.join(machine.name for machine in machines)})"
        if machines
        else "It has no machine"
    )
    raise OrchError(
        f"{gone}, but the store cannot record that {state.run} has stopped. {refusal} "
        f"Then run `orch cancel {state.run}`, or remove the run with `orch delete {state.run}`."
    ) from refusal


def release_orphans(store: Store, orphans: Sequence[tuple[Provider, Machine]]) -> None:
    """Returns once all of the machines are confirmed gone. No run records one that stays, so the error names each."""
    releases = [(machine, in_background(_release, provider, machine)) for provider, machine in orphans]
    problems = []
    for machine, release in releases:
        if isinstance(error := release.exception(), CleanupIncomplete):
            problems.append(
                str(error) if machine.offer.queue else f"{error} Remove that by hand, since it may be billed."
            )
        elif error:
            problems.append(
                f"{machine.name} at {machine.offer.place} may still be billing: {error}\n"
                f"Try again with `orch gc --store {shlex.quote(store.url)}`, or delete it at the provider."
            )
    if problems:
        raise OrchError("\n".join(problems))


def _release(provider: Provider, machine: Machine) -> None:
    """Releases a machine with retries, since some providers (Verda) refuse to delete one that is still starting."""
    refused = retry_if_exception(
        lambda error: isinstance(error, ProviderError) and not isinstance(error, CleanupIncomplete)
    )
    retrying = Retrying(retry=refused, stop=stop_after_delay(_RETRY_TIMEOUT_S), wait=wait_fixed(_RETRY_S), reraise=True)
    retrying(provider.release, machine)


def listed_machines(
    store: Store, warn: Callable[[str], None], providers: Providers, prefixes: Sequence[str], offers: Sequence[Offer]
) -> list[tuple[Provider, Machine]]:
    """Returns the machines at any provider whose names start with one of `prefixes`.

    `offers` say which clusters to search.
    """
    # One search of an account finds the machines of every prefix.
    listed, shared_start = [], os.path.commonprefix(prefixes)  # noqa: RUF071
    try:
        for provider in (provider.searching(offers) for provider in providers):
            if store.url.startswith("s3://") or provider.capabilities.owned:
                machines = provider.find(shared_start, lambda why: warn(f"Not searched for orphaned machines: {why}"))
                listed += [(provider, machine) for machine in machines if machine.name.startswith(tuple(prefixes))]
    except OrchError as error:
        warn(f"The providers were not searched for orphaned machines: {error}")
    return listed
