"""Adds to a run's journal what only the attempts' own records show: lost events, and further allocations."""

from typing import NamedTuple

from orchestrator.messages.notices import warning
from orchestrator.providers.registry import Providers
from orchestrator.runs import requeue
from orchestrator.runs.journal import Journal, load_any_spec, unrecorded_attempts
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids, attempt_number, attempt_token
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import AttemptSpec, WorkerControl, find_heartbeat
from orchestrator.runs.records.state import Attempt, Event, ending_of
from orchestrator.runs.store_identity import address_prefix, own_prefixes, prefix_of
from orchestrator.supervisor.attempts import end_event
from orchestrator.supervisor.orphans import listed_machines


class _AllowanceEnd(NamedTuple):
    """The end of a machine's allowance according to one record, and the number of cuts that it reflects."""

    cuts: int
    expires_at: float


def reconcile(journal: Journal, providers: Providers) -> None:
    """Brings the journal up to date. It writes nothing if the journal is intact, and no job has gone on without it."""
    _record_lost_events(journal, providers)
    record_allocations(journal)
    if not journal.state.standby and (success := requeue.unrecorded_success(journal.lease.store, journal.state)):
        journal.record(success)


def record_allocations(journal: Journal) -> None:
    """Records the attempts that a job at a cluster has gone on to by itself."""
    for ended, following in requeue.unrecorded_allocations(journal.lease.store, journal.state):
        if journal.state.active:
            journal.record(end_event(ended))
        journal.record(requeue.requeue_event(journal.state, ended, following))


def _record_lost_events(journal: Journal, providers: Providers) -> None:
    """Records again the attempts and machines whose events are lost."""
    store, known_until = journal.lease.store, journal.state.updated_at
    unrecorded, unreadable = unrecorded_attempts(store, journal.state), _unreadable_attempts(journal)
    # Losing the last events leaves no gap in the numbers, so the loss is recorded here.
    if (unrecorded or unreadable) and not journal.state.lost_events:
        journal.record(Event(lost=1, text="the run's last events are missing.", kind="warning"))
    for spec in unrecorded:
        _record_attempt(journal, spec)
    for attempt_id in unreadable:
        _record_listed_machine(journal, providers, attempt_id, known_until)
    if not journal.state.lost_events:
        return
    for attempt in journal.state.attempts[:-1]:
        if not attempt.ended:
            journal.record(Event(attempt=_close_attempt(journal, attempt)))
    for machine in journal.state.live_machines:
        if (restored := _restore_machine(journal, providers, machine)) != machine:
            journal.record_machine(restored)


def _unreadable_attempts(journal: Journal) -> list[str]:
    """Returns the ids of the attempts that the journal lacks, and whose own spec is damaged too."""
    store, state = journal.lease.store, journal.state
    recorded_ids, unreadable = {attempt.id for attempt in (*state.attempts, *state.standbys)}, []
    unrecorded_ids = (attempt_id for attempt_id in attempt_ids(store, state.run) if attempt_id not in recorded_ids)
    for keys in (AttemptKeys(state.run, attempt_id) for attempt_id in unrecorded_ids):
        try:
            codec.read_optional(store, keys.spec, AttemptSpec) or codec.read_optional(store, keys.standby, AttemptSpec)
        except codec.DamagedRecord:
            unreadable.append(keys.attempt)
    return unreadable


def _record_listed_machine(journal: Journal, providers: Providers, attempt_id: str, known_until: float) -> None:
    """Finds an unreadable attempt's machine in the providers' listings, and records it only so that it is released.

    The machine's name ends in the same token as the attempt's id.
    """
    store = journal.lease.store
    prefixes = {*own_prefixes(store), address_prefix(store), *map(prefix_of, journal.state.offers)}
    names = sorted(prefix + attempt_token(attempt_id) for prefix in prefixes)
    if any(name in journal.state.offers for name in names):
        return
    spec = load_any_spec(store, journal.state.run)
    offers = [candidate.offer for candidate in spec.candidates]
    listed = listed_machines(store, lambda why: journal.pending_notices.append(warning(why)), providers, names, offers)
    # A disk that has outlived its machine is not billed as a machine, and `orch gc` removes it.
    for machine in [machine for _, machine in listed if "leftover" not in machine.handle][:1]:
        offer = machine.offer
        planned_prices = (
            candidate.offer.usd_per_hour for candidate in spec.candidates if candidate.offer.provider == offer.provider
        )
        offer = offer.replace(usd_per_hour=offer.usd_per_hour or max(planned_prices, default=0.0))
        since = known_until or spec.created_at or journal.lease.clock.now()
        machine = machine.replace(offer=offer, requested_at=since).launched(since).release_begun()
        text = f"Found {machine.name}, whose records are lost. It is being deleted."
        journal.record(Event(machine=machine.replace(priced=False), text=text))


def _record_attempt(journal: Journal, spec: AttemptSpec) -> None:
    """Records an attempt or a standby again from its spec, with its machine if the journal lacks that too."""
    state, heartbeat = journal.state, find_heartbeat(journal.lease.store, journal.state.run, spec.id)
    if spec.machine_record:
        began_at = spec.machine_record.requested_at
    else:
        began_at = heartbeat.started_at if heartbeat else journal.lease.clock.now()
    attempt = Attempt(id=spec.id, machine=spec.machine, candidate=spec.candidate, ranks=spec.ranks, started_at=began_at)
    if spec.standby:  # The standby is given up, since no record says any more what it was prepared for.
        attempt = _close_attempt(journal, attempt).replace(standby=True, ended="cancelled")
    elif state.attempts and attempt_number(spec.id) < attempt_number(state.attempts[-1].id):
        attempt = _close_attempt(journal, attempt)
    machine = None if spec.machine in state.offers else spec.machine_record
    description = "a standby machine" if spec.standby else f"attempt {attempt_number(spec.id)}"
    journal.record(Event(attempt=attempt, machine=machine, text=f"Found {description} again."))


def _close_attempt(journal: Journal, attempt: Attempt) -> Attempt:
    """Returns an attempt that is known to be over, with the ending that its last heartbeat shows."""
    heartbeat = find_heartbeat(journal.lease.store, journal.state.run, attempt.id)
    ended = ending_of(heartbeat.outcome) if heartbeat and heartbeat.outcome else "preempted"
    return (attempt.with_heartbeat(heartbeat) if heartbeat else attempt).replace(
        ended=ended, ended_at=attempt.started_at
    )


def _restore_machine(journal: Journal, providers: Providers, machine: Machine) -> Machine:
    """Returns the machine with its provider's handle, and with the longest allowance that its worker may hold."""
    store, attempt = journal.lease.store, journal.state.last_attempt_on(machine.name)
    if attempt is None:
        return machine
    keys = AttemptKeys(journal.state.run, attempt.id)
    spec = codec.read_if_intact(store, keys.standby if attempt.standby else keys.spec, AttemptSpec)
    control = codec.read_if_intact(store, keys.control, WorkerControl)
    machine_record = spec.machine_record if spec else None
    heartbeat = find_heartbeat(store, journal.state.run, attempt.id)
    expires_at = _latest_allowance_end(machine, machine_record, control, heartbeat.cuts if heartbeat else 0)
    handle = (
        machine.handle
        or (machine_record and machine_record.handle)
        or providers.of(machine.offer).handle(machine.name, machine.offer)
    )
    cuts = max(machine.cuts, control.cuts if control else 0)
    return machine.replace(handle=handle, expires_at=expires_at, cuts=cuts, cut_to=None)


def _latest_allowance_end(
    machine: Machine, machine_record: Machine | None, control: WorkerControl | None, confirmed_cuts: int
) -> float | None:
    """Returns the latest end of the allowance that the worker may hold, according to any of these records.

    Money that a settled cut freed may be another machine's by now, so ends from before that cut do not count.
    """
    ends = [
        _AllowanceEnd(record.cuts - bool(record.cut_to), record.expires_at)
        for record in (machine, machine_record)
        if record and record.expires_at
    ]
    settled_cuts = max([confirmed_cuts, *(end.cuts for end in ends)])
    ends += [_AllowanceEnd(control.cuts, control.expires_at)] if control and control.expires_at else []
    min_cuts = max((end.cuts for end in ends if end.cuts <= settled_cuts), default=0)
    return max((end.expires_at for end in ends if end.cuts >= min_cuts), default=None)
