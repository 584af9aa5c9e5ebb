"""Lets a job at a cluster go on in a new allocation, with or without a supervisor.

A machine at a cluster is one job in its queue. After a time limit or a preemption the cluster runs that job again, and
each allocation is an attempt of its own. The next attempt's id follows from the last one's, so the job and the
supervisor agree on it without asking each other. Whichever of them comes first stores that attempt's records, and the
journal catches up with them later.
"""

from collections.abc import Iterator

from orchestrator.runs import lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, attempt_id, attempt_number, attempt_token
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import AttemptSpec, Heartbeat, WorkerControl, find_heartbeat
from orchestrator.runs.records.state import Attempt, Ending, Event, RunState, ending_of
from orchestrator.storage.base import Store

REQUEUED_ENDINGS: tuple[Ending, ...] = ("preempted", "crashed", "hung")
# An allocation's exit status tells the cluster whether to run the job again. The clusters' shell scripts use these too.
EXIT_IS_OVER, EXIT_GOES_ON, EXIT_TRY_AGAIN, EXIT_FAILED = 0, 75, 76, 78


def goes_on(heartbeat: Heartbeat | None) -> bool:
    """Returns whether a job takes another allocation, given the last heartbeat of an attempt that is over.

    It does if the same settings may succeed next time. Anything else is for a supervisor to decide.
    """
    if heartbeat and (heartbeat.standby or heartbeat.stays_until):
        return False
    return not (heartbeat and heartbeat.outcome) or ending_of(heartbeat.outcome) in REQUEUED_ENDINGS


def next_keys(keys: AttemptKeys) -> AttemptKeys:
    """Returns the keys of the attempt that follows in the same job."""
    return AttemptKeys(keys.run, attempt_id(attempt_number(keys.attempt) + 1, attempt_token(keys.attempt)))


def store_next_attempt(store: Store, keys: AttemptKeys, spec: AttemptSpec) -> None:
    """Stores the records of the attempt that follows this one in the same job, unless they exist."""
    following = next_keys(keys)
    if codec.read_if_intact(store, following.spec, AttemptSpec):
        return
    machine = spec.machine_record
    control = codec.read_if_intact(store, keys.control, WorkerControl) or WorkerControl(
        expires_at=machine.expires_at if machine else None
    )
    if heartbeat := find_heartbeat(store, keys.run, keys.attempt):
        control = control.allocated_at(heartbeat.set_up_began_at)
        paid_s = spec.candidate.offer.allowance_s_for(heartbeat.transfer_usd(spec.candidate))
        control = control.replace(expires_at=control.expires_at and control.expires_at - paid_s, queued_at=heartbeat.at)
    # The spec comes last, since it makes the attempt exist.
    codec.write(store, following.control, control.replace(stop=None if control.stop == "notice" else control.stop))
    codec.write(store, following.spec, spec.replace(id=following.attempt, first_id=spec.first_id or spec.id))


def unrecorded_allocations(store: Store, state: RunState) -> Iterator[tuple[Attempt, Attempt]]:
    """Yields each attempt that its job has gone on from unrecorded, as it ended, with the attempt that followed it."""
    last = state.attempts[-1] if state.attempts else None
    if not (last and last.candidate.offer.capabilities.queued) or state.verdict:
        return
    is_wanted = not state.machine(last.machine).is_ending
    while codec.read_if_intact(store, (keys := next_keys(AttemptKeys(state.run, last.id))).spec, AttemptSpec):
        heartbeat = find_heartbeat(store, state.run, last.id)
        # A node that had lost sight of the others may have stored an attempt that will never begin.
        may_begin = is_wanted and not (heartbeat and heartbeat.has_succeeded)
        if not (may_begin or find_heartbeat(store, state.run, keys.attempt)):
            return
        last = last.with_heartbeat(heartbeat) if heartbeat else last
        outcome, ended_at = heartbeat and heartbeat.outcome, heartbeat.at if heartbeat else last.started_at
        ending = ending_of(outcome) if outcome and goes_on(heartbeat) else "preempted"
        ended = last
        if not last.ended:
            ended = last.replace(ended=ending, ended_at=ended_at, message=outcome.message if outcome else "")
        step = (heartbeat and heartbeat.checkpoint_step) or last.from_step
        last = Attempt(
            id=keys.attempt,
            machine=last.machine,
            candidate=last.candidate,
            ranks=last.ranks,
            started_at=max(ended_at, state.resumed_at),
            from_step=step,
        )
        yield ended, last


def requeue_event(state: RunState, ended: Attempt, following: Attempt) -> Event:
    """Returns the event that begins the following attempt. Its allowance has paid for the last one's transfers."""
    machine, candidate = state.machine(ended.machine), ended.candidate
    if machine.expires_at and ended.heartbeat:
        paid_s = candidate.offer.allowance_s_for(ended.heartbeat.transfer_usd(candidate))
        machine = machine.replace(expires_at=machine.expires_at - paid_s)
    return Event(
        attempt=following,
        machine=machine,
        checkpoint_step=following.from_step,
        text=f"Attempt {attempt_number(following.id)}: the same job goes on in a new allocation.",
    )


def changed_waits(state: RunState, heard_since: float = 0.0) -> Iterator[Machine]:
    """Yields each live machine whose time in the queue differs from what its attempts' heartbeats now show.

    An allocation whose last heartbeat is older than `heard_since` counts as over.
    """
    for machine in state.live_machines:
        if not machine.offer.capabilities.queued:
            continue
        queued_s, queued_at = 0.0, machine.requested_at
        is_allocated = False
        for attempt in (*state.standbys, *state.attempts):
            if attempt.machine == machine.name and (heartbeat := attempt.heartbeat):
                queued_s += max(0.0, heartbeat.set_up_began_at - queued_at)
                queued_at = max(heartbeat.at, heartbeat.stays_until or 0)
                is_allocated = not (attempt.ended or heartbeat.outcome or heartbeat.at < heard_since)
        if (updated := machine.with_waits(round(queued_s, 1), None if is_allocated else queued_at)) != machine:
            yield updated


def unrecorded_success(store: Store, state: RunState) -> Event | None:
    """Returns the event that gives the run its verdict, if its job at a cluster has succeeded unrecorded."""
    attempt = state.active
    if not (attempt and attempt.candidate.offer.capabilities.queued) or state.verdict:
        return None
    heartbeat = find_heartbeat(store, state.run, attempt.id)
    if not (heartbeat and heartbeat.has_succeeded):
        return None
    attempt = attempt.with_heartbeat(heartbeat).replace(ended="succeeded", ended_at=heartbeat.at)
    return Event(
        at=heartbeat.at,
        attempt=attempt,
        checkpoint_step=heartbeat.checkpoint_step,
        verdict="succeeded",
        text=attempt.success_message,
        kind="success",
    )


def with_unrecorded_progress(store: Store, state: RunState) -> RunState:
    """Returns the state as a supervisor would record it, for a reader that holds no lease.

    A job at a cluster ends and removes itself, so a run that has succeeded there with no supervisor is finished.
    """
    seq, updated_at = state.seq, state.updated_at
    for ended, following in unrecorded_allocations(store, state):
        state = state.apply(Event(attempt=ended))
        state = state.apply(requeue_event(state, ended, following))
    state = state.replace(seq=seq, updated_at=updated_at)
    success = unrecorded_success(store, state)
    if success and not state.standby and not lease.holder(store, state.run, store.now()):
        return state.apply(success.replace(seq=seq, state="succeeded"))
    return state
