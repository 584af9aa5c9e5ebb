"""Put back on a run's books what its lost events held, from the attempts' own records."""

from orchestrator.policy.health import ending_of
from orchestrator.providers.registry import Providers
from orchestrator.runs.books.journal import Journal, unbooked_attempts
from orchestrator.runs.records import (
    Attempt,
    AttemptKeys,
    AttemptSpec,
    Event,
    Machine,
    Orders,
    codec,
    find_heartbeat,
)
from orchestrator.runs.records.layout import attempt_number


def mend(journal: Journal, providers: Providers) -> None:
    """Writes nothing to books that are whole."""
    for spec in unbooked_attempts(journal.lease.store, journal.state):
        if not journal.state.lost_events:  # The last ones leave no gap to be noticed by.
            journal.record(Event(lost=1, text="Warning: the run's last events are missing."))
        _book(journal, spec)
    if not journal.state.lost_events:
        return
    for attempt in journal.state.attempts[:-1]:
        if not attempt.ended:
            journal.record(Event(attempt=_closed(journal, attempt)))
    for machine in journal.state.live_machines:
        if (completed := _completed(journal, providers, machine)) != machine:
            journal.record(Event(machine=completed))


def _book(journal: Journal, spec: AttemptSpec) -> None:
    state, beat = journal.state, find_heartbeat(journal.lease.store, journal.state.run, spec.id)
    began_at = spec.booked.requested_at if spec.booked else beat.started_at if beat else journal.lease.clock.now()
    attempt = Attempt(id=spec.id, machine=spec.machine, option=spec.option, ranks=spec.ranks, started_at=began_at)
    if spec.standby:  # It is given up, since nothing says any more what it was prepared for.
        attempt = _closed(journal, attempt).but(spare=True, ended="cancelled")
    elif state.attempts and attempt_number(spec.id) < attempt_number(state.attempts[-1].id):
        attempt = _closed(journal, attempt)
    machine = None if spec.machine in state.offers else spec.booked
    found = "a spare machine" if spec.standby else f"attempt {attempt_number(spec.id)}"
    journal.record(Event(attempt=attempt, machine=machine, text=f"Found {found} again."))


def _closed(journal: Journal, attempt: Attempt) -> Attempt:
    """One that has a successor, as its last heartbeat tells it."""
    beat = find_heartbeat(journal.lease.store, journal.state.run, attempt.id)
    ended = ending_of(beat.outcome) if beat and beat.outcome else "preempted"
    return (attempt.hearing(beat) if beat else attempt).but(ended=ended, ended_at=attempt.started_at)


def _completed(journal: Journal, providers: Providers, machine: Machine) -> Machine:
    """With what finds it at its provider, and all of the allowance that its worker may hold."""
    store, attempt = journal.lease.store, journal.state.last_attempt_on(machine.name)
    if attempt is None:
        return machine
    keys = AttemptKeys(journal.state.run, attempt.id)
    spec = codec.read_if_whole(store, keys.standby if attempt.spare else keys.spec, AttemptSpec)
    orders = codec.read_if_whole(store, keys.orders, Orders)
    booked = spec.booked if spec else None
    ends = (each.expires_at for each in (machine, booked, orders) if each and each.expires_at)
    handle = (
        machine.handle or (booked and booked.handle) or providers.of(machine.offer).handle(machine.name, machine.offer)
    )
    cuts = max(machine.cuts, orders.cuts if orders else 0)
    return machine.but(handle=handle, expires_at=max(ends, default=None), cuts=cuts, cut_to=None)
