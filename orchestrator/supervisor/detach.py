"""Moves the supervisor off this terminal: to a background process, or to a small rented machine."""

import math
import sys
from collections.abc import Callable

from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import usd
from orchestrator.planning.market.offers import place_names
from orchestrator.policy import budget, refusals
from orchestrator.policy.actions import Conclude
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Observation
from orchestrator.providers.base import LaunchError, MachineJob
from orchestrator.providers.local import extra_env, spawn
from orchestrator.providers.registry import Providers
from orchestrator.runs import lease
from orchestrator.runs.clock import Clock
from orchestrator.runs.journal import Journal, load_spec, load_state
from orchestrator.runs.lease import Lease
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event
from orchestrator.runs.status import Status
from orchestrator.storage.base import Store
from orchestrator.supervisor.fleet import Fleet
from orchestrator.system.cache import cache_dir
from orchestrator.system.threads import in_background

_MAX_FAILED_MACHINES = 3  # Renting gives up after this many machines that may have been billed have failed.
_TAKEOVER_TIMEOUT_S, _SUBMISSION_TIMEOUT_S = 600.0, 120.0
_POLL_S = 0.2


def supervisor_offers(spec: RunSpec) -> list[Offer]:
    """Returns machines at the run's own providers and regions, in the order in which they are tried."""
    names = sorted({candidate.offer.provider for candidate in spec.candidates})
    regions = spec.recipe.compute.regions
    # compute.regions may name a zone, and the offers of small machines have none.
    worker_regions = {(candidate.offer.provider, candidate.offer.region) for candidate in spec.candidates}

    def allowed(offer: Offer) -> bool:
        is_named = any(region.lower() in place_names(offer) for region in regions)
        return not regions or is_named or (offer.provider, offer.region) in worker_regions

    names_by_provider = Providers().group_by_kind(names).items()
    if offers := [
        offer
        for provider, provider_names in names_by_provider
        for offer in provider.supervisor_offers(provider_names, allowed)
    ]:
        # GCP comes first, since only a supervisor on GCP can rent workers there.
        return sorted(offers, key=lambda offer: offer.provider != "gcp")
    where = f" in {', '.join(regions)}" if regions else ""
    raise OrchError(f"None of {', '.join(names)} offers a small on-demand machine{where} for --detach.")


def has_work(status: Status) -> bool:
    """Returns False if the run is finished or can only end, as when its budget cannot pay for a start."""
    ends_now = status.spec.billed and isinstance(decide(Observation(status.spec, status.state, status.at)), Conclude)
    return not (status.state.finished or ends_now)


def detach(store: Store, run: str, progress: Callable[[str], None]) -> None:
    """Starts a detached supervisor, and returns once it holds the lease, so that this computer can be switched off."""
    spec, clock = load_spec(store, run), Clock(store)
    if spec.needs_this_computer:
        log = cache_dir("logs") / f"supervisor-{run}.log"
        process = spawn(
            [sys.executable, "-m", "orchestrator.supervisor", "--store", store.url, "--run", run],
            log,
            extra_env(spec.recipe),
        )
        _await_takeover(store, run, lambda: process.poll() is not None, f"See {log}.")
        _await_submission(store, spec, lambda: process.poll() is not None)
        return
    with Lease(store, run, clock) as run_lease:
        journal = Journal(run_lease)
        if error := _rent_any(spec, journal, progress):
            remaining = ", ".join(machine.name for machine in journal.state.live_machines if machine.may_exist)
            billing = f" {remaining} may still be billing: `orch cancel {run}` stops all of it." if remaining else ""
            raise OrchError(f"No machine for the supervisor: {error}\n`orch resume {run}` runs it from here.{billing}")
    progress("Waiting for the supervisor to take over")
    _await_takeover(store, run, lambda: False, f"Its machine is billing: `orch cancel {run}` removes it.")


def _rent_any(spec: RunSpec, journal: Journal, progress: Callable[[str], None]) -> BaseException | None:
    """Tries the offers in turn, and returns the last failure if none started. A refusal is free and does not count."""
    fleet, paid_for = Fleet(journal, Providers(), in_background), 0
    error: BaseException | None = OrchError("every offer has been refused before.")
    for offer in supervisor_offers(spec):
        if any(refusal.rules_out(offer) for refusal in refusals.in_force(journal.state)):
            continue
        progress(f"Starting the supervisor on {offer}")
        error = _rent(spec, journal, fleet, offer)
        if not isinstance(error, LaunchError) or error.kind in ("setup", "aborted"):
            break
        paid_for += error.billed_from is not None or error.unconfirmed
        if paid_for == _MAX_FAILED_MACHINES:
            break
    return error


def _rent(spec: RunSpec, journal: Journal, fleet: Fleet, offer: Offer) -> BaseException | None:
    """Rents one machine for the supervisor, and returns the error if that fails.

    Whatever a failed launch leaves is in the journal, so the next supervisor releases it if this process cannot.
    """
    store, clock = journal.lease.store, journal.lease.clock
    allowance_s = budget.supervisor_allowance_s(Observation(spec, journal.state, clock.now()), offer)
    if allowance_s == 0:
        return LaunchError("aborted", "the budget is used up.")
    machine = fleet.new_machine(offer, role="supervisor", expires_at=allowance_s and clock.now() + allowance_s)
    journal.record(Event(machine=machine, text=f"Supervisor: {offer}, {usd(offer.total_usd_per_hour)}/h."))
    fleet.launch(machine, MachineJob(store.url, spec, attempt=None), {})
    launch = fleet.launches[machine.name]
    while fleet.launches and not machine.has_expired(clock.now()):
        _poll(journal, fleet)
    error = launch.exception() if launch.done() else LaunchError("aborted", "its allowance ended while it started.")
    if error and journal.state.machine(machine.name).may_exist:
        fleet.release(journal.state.machine(machine.name))
        while fleet.release_after[machine.name] == math.inf:  # The release must end before this process does.
            _poll(journal, fleet)
    return error


def _poll(journal: Journal, fleet: Fleet) -> None:
    """Waits a moment, renews the lease, and records the launches and releases that have ended."""
    journal.lease.clock.sleep(_POLL_S)
    journal.lease.renew_if_due()
    fleet.collect()


def _await_submission(store: Store, spec: RunSpec, exited: Callable[[], bool]) -> None:
    """Waits until a cluster has the run's job, or has refused it, since until then this computer must stay on."""
    clock = Clock(store)
    give_up_at = clock.now() + _SUBMISSION_TIMEOUT_S
    may_queue = any(candidate.offer.capabilities.queued for candidate in spec.candidates)
    while may_queue and not exited() and clock.now() < give_up_at:
        state = load_state(store, spec.name)
        if any(machine.answered or not machine.offer.capabilities.queued for machine in state.live_machines):
            return
        clock.sleep(_POLL_S)


def _await_takeover(store: Store, run: str, exited: Callable[[], bool], advice: str) -> None:
    clock = Clock(store)
    give_up_at = clock.now() + _TAKEOVER_TIMEOUT_S
    while True:
        is_hopeless = exited() or clock.now() > give_up_at
        if lease.holder(store, run, clock.now()) or load_state(store, run).finished:
            return
        if is_hopeless:
            raise OrchError(f"The supervisor of {run} did not start. {advice} `orch resume {run}` runs it from here.")
        clock.sleep(_POLL_S)
