"""Put back on a run's books what its lost events held, from the attempts' own records."""

from orchestrator.messages.notices import warning
from orchestrator.policy.health import ending_of
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal, load_any_spec, unrecorded_attempts
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids, attempt_number, attempt_token
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import AttemptSpec, WorkerControl, find_heartbeat
from orchestrator.runs.records.state import Attempt, Event
from orchestrator.runs.store_identity import address_prefix, own_prefixes, prefix_of
from orchestrator.supervisor.orphans import listed_machines


def reconcile(journal: Journal, providers: Providers) -> None:
    """Writes nothing to books that are whole."""
    store, known_until = journal.lease.store, journal.state.updated_at
    unbooked, unreadable = unrecorded_attempts(store, journal.state), _unreadable_attempts(journal)
    if (unbooked or unreadable) and not journal.state.lost_events:  # The last ones leave no gap to be noticed by.
        journal.record(Event(lost=1, text="the run's last events are missing.", kind="warning"))
    for spec in unbooked:
        _book(journal, spec)
    for attempt_id in unreadable:
        _book_listed(journal, providers, attempt_id, known_until)
    if not journal.state.lost_events:
        return
    for attempt in journal.state.attempts[:-1]:
        if not attempt.ended:
            journal.record(Event(attempt=_closed(journal, attempt)))
    for machine in journal.state.live_machines:
        if (completed := _completed(journal, providers, machine)) != machine:
            journal.update(completed)


def _unreadable_attempts(journal: Journal) -> list[str]:
    """Those that are on no books, and whose own record is damaged too."""
    store, state = journal.lease.store, journal.state
    machine_record, unreadable = {each.id for each in (*state.attempts, *state.standbys)}, []
    for keys in (AttemptKeys(state.run, each) for each in attempt_ids(store, state.run) if each not in machine_record):
        try:
            codec.read_optional(store, keys.spec, AttemptSpec) or codec.read_optional(store, keys.standby, AttemptSpec)
        except codec.DamagedRecord:
            unreadable.append(keys.attempt)
    return unreadable


def _book_listed(journal: Journal, providers: Providers, attempt: str, known_until: float) -> None:
    """An attempt's id ends as its machine's name does. That machine is booked only to be released."""
    store = journal.lease.store
    prefixes = {*own_prefixes(store), address_prefix(store), *map(prefix_of, journal.state.offers)}
    names = sorted(prefix + attempt_token(attempt) for prefix in prefixes)
    if any(name in journal.state.offers for name in names):
        return
    listed = listed_machines(store, lambda why: journal.news.append(warning(why)), providers, names)
    # A disk that has outlived its machine does not bill as one, and `orch gc` removes it.
    for machine in [machine for _, machine in listed if "leftover" not in machine.handle][:1]:
        spec, offer = load_any_spec(store, journal.state.run), machine.offer
        planned = (each.offer.usd_per_hour for each in spec.candidates if each.offer.provider == offer.provider)
        offer = offer.replace(usd_per_hour=offer.usd_per_hour or max(planned, default=0.0))
        since = known_until or spec.created_at or journal.lease.clock.now()
        machine = machine.replace(offer=offer, requested_at=since, billed_from=since, answered=True, releasing=True)
        text = f"Found {machine.name}, whose records are lost. It is being deleted."
        journal.record(Event(machine=machine.replace(priced=False), text=text))


def _book(journal: Journal, spec: AttemptSpec) -> None:
    state, heartbeat = journal.state, find_heartbeat(journal.lease.store, journal.state.run, spec.id)
    began_at = (
        spec.machine_record.requested_at
        if spec.machine_record
        else heartbeat.started_at
        if heartbeat
        else journal.lease.clock.now()
    )
    attempt = Attempt(id=spec.id, machine=spec.machine, candidate=spec.candidate, ranks=spec.ranks, started_at=began_at)
    if spec.standby:  # It is given up, since nothing says any more what it was prepared for.
        attempt = _closed(journal, attempt).replace(standby=True, ended="cancelled")
    elif state.attempts and attempt_number(spec.id) < attempt_number(state.attempts[-1].id):
        attempt = _closed(journal, attempt)
    machine = None if spec.machine in state.offers else spec.machine_record
    found = "a spare machine" if spec.standby else f"attempt {attempt_number(spec.id)}"
    journal.record(Event(attempt=attempt, machine=machine, text=f"Found {found} again."))


def _closed(journal: Journal, attempt: Attempt) -> Attempt:
    """One that has a successor, as its last heartbeat tells it."""
    heartbeat = find_heartbeat(journal.lease.store, journal.state.run, attempt.id)
    ended = ending_of(heartbeat.outcome) if heartbeat and heartbeat.outcome else "preempted"
    return (attempt.with_heartbeat(heartbeat) if heartbeat else attempt).replace(
        ended=ended, ended_at=attempt.started_at
    )


def _completed(journal: Journal, providers: Providers, machine: Machine) -> Machine:
    """With what finds it at its provider, and all of the allowance that its worker may hold."""
    store, attempt = journal.lease.store, journal.state.last_attempt_on(machine.name)
    if attempt is None:
        return machine
    keys = AttemptKeys(journal.state.run, attempt.id)
    spec = codec.read_if_whole(store, keys.standby if attempt.standby else keys.spec, AttemptSpec)
    control = codec.read_if_whole(store, keys.control, WorkerControl)
    machine_record = spec.machine_record if spec else None
    heartbeat = find_heartbeat(store, journal.state.run, attempt.id)
    expires_at = _most_held(machine, machine_record, control, heartbeat.cuts if heartbeat else 0)
    handle = (
        machine.handle
        or (machine_record and machine_record.handle)
        or providers.of(machine.offer).handle(machine.name, machine.offer)
    )
    cuts = max(machine.cuts, control.cuts if control else 0)
    return machine.replace(handle=handle, expires_at=expires_at, cuts=cuts, cut_to=None)


def _most_held(
    machine: Machine, machine_record: Machine | None, control: WorkerControl | None, confirmed_cuts: int
) -> float | None:
    """What a settled cut took away may be another machine's by now, so the ends from before it do not count."""
    ends = [
        (each.cuts - bool(each.cut_to), each.expires_at)
        for each in (machine, machine_record)
        if each and each.expires_at
    ]
    settled = max([confirmed_cuts, *(cuts for cuts, _ in ends)])
    ends += [(control.cuts, control.expires_at)] if control and control.expires_at else []
    since = max((cuts for cuts, _ in ends if cuts <= settled), default=0)
    return max((end for cuts, end in ends if cuts >= since), default=None)
