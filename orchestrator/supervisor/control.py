"""The operations that commands call: supervise a run, follow it, cancel it, or transfer its machine to another run."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice, warning
from orchestrator.planning.history.measurements import record_run
from orchestrator.providers.base import Provider
from orchestrator.providers.registry import Providers
from orchestrator.runs import lease
from orchestrator.runs.clock import Clock
from orchestrator.runs.journal import (
    Journal,
    all_states,
    load_any_spec,
    load_spec,
    load_state,
    may_have_unrecorded_machines,
    read_events,
)
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.people import current_user
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import check_run_uid
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Cancel, find_cancel
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, list_statuses, read_status
from orchestrator.storage.base import Store, StoreDenied, StoreError, StoreFull
from orchestrator.supervisor import webhook
from orchestrator.supervisor.detach import detach as detach_supervisor
from orchestrator.supervisor.detach import has_work
from orchestrator.supervisor.key_renewal import renewing_keys
from orchestrator.supervisor.loop import Observer, Supervisor
from orchestrator.supervisor.orphans import find_orphans, release_orphans, release_recorded, unclaimed_advice
from orchestrator.system.processes import staying_awake


def supervise(
    store: Store,
    run: str,
    *,
    provider: Provider | None = None,
    observer: Observer | None = None,
    keep_machine: bool = False,
    own_machine: str | None = None,
) -> RunState:
    """Supervises a run to its end, from whatever state it is in.

    Raises AlreadySupervised if another process is doing so.
    """
    load_any_spec(store, run)  # A mistyped name must not leave a lease behind.
    with Lease(store, run) as run_lease:
        spec, journal = load_any_spec(store, run), Journal(run_lease)
        was_finished = journal.state.finished
        if not (
            (journal.state.verdict and not may_have_unrecorded_machines(store, journal.state))
            or find_cancel(store, run)
        ):
            load_spec(store, run).check_known()
        uses_history = spec.billed or spec.recipe.compute.market == "deadline"
        history = [state for state in all_states(store) if state.run != run] if uses_history else []
        supervisor = Supervisor(
            spec, journal, Providers(provider), own_machine=own_machine, keep_machine=keep_machine, history=history
        )
        with nullcontext() if spec.local and not spec.billed else staying_awake(), renewing_keys(spec, journal):
            state = supervisor.run(observer)
    if not was_finished:
        _after_finish(store, Status(spec, state, run_lease.clock.now()), observer)
    return state


def supervise_or_detach(
    store: Store,
    run: str,
    *,
    detach: bool,
    observer: Observer | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Status:
    """Completes a launch or a resume: supervises the run to its end, or starts a detached supervisor for it."""
    if detach and has_work(read_status(store, run)):
        detach_supervisor(store, run, progress)
    else:
        supervise(store, run, observer=observer)
    return read_status(store, run)


def _after_finish(store: Store, status: Status, observer: Observer | None) -> None:
    if (problem := webhook.notify(status)) and observer:
        observer(status, [warning(problem)])
    with suppress(StoreError):
        list_statuses(store)  # This updates the index, so that `orch status` never has many runs to read.
        if (status.spec.billed or not status.spec.local) and not status.spec.unknown_settings:
            record_run(store, status.spec, status.state)


def with_queue_reason(status: Status) -> Status:
    """Returns the status of a queued run with what its cluster says now, which no supervisor is there to record."""
    machine = status.state.machine(status.state.attempts[-1].machine)
    presence, reason = Providers().of(machine.offer).inspect(machine)
    if presence in (Presence.GONE, Presence.IDLE, Presence.CANCELLED):
        reason = f"the cluster no longer has its job. {reason}".strip()
    return replace(status, state=status.state.with_machine(machine.replace(queue_reason=reason)))


def request_cancel(store: Store, run: str, keep_machine: bool = False, save: bool = True) -> None:
    """Stores a request to cancel, and returns without waiting for the run to stop."""
    codec.write(store, RunKeys(run).cancel, Cancel(save=save, keep_machine=keep_machine, by=current_user()))


def cancel(
    store: Store, run: str, *, save: bool = True, observer: Observer | None = None, run_uid: str | None = None
) -> RunState:
    """Cancels a run, and returns once the provider confirms that every machine is gone.

    If the run has no supervisor, this process does the work. If `run_uid` is given, another run that has taken the name
    since is left alone.
    """
    check_run_uid(store, run, run_uid)
    run_uid, state = _known_run_uid(load_any_spec(store, run)), load_state(store, run)
    damaged = state.seq == 0 or may_have_unrecorded_machines(store, state)
    try:
        if damaged or state.live_machines or not state.finished:
            request_cancel(store, run, save=save)
        state = _wait_until_stopped(store, run, run_uid, observer)
    except StoreError as refusal:
        # No worker can save to a full store, so releasing the machines loses nothing. If the store only denies us
        # access, the worker may still be able to save, so its machine is released only if no save is wanted.
        loses_nothing = isinstance(refusal, StoreFull) or (isinstance(refusal, StoreDenied) and not save)
        if loses_nothing and not lease.holder(store, run, store.now()):
            release_recorded(store, load_state(store, run, run_uid), refusal)
        raise
    if damaged:
        _release_orphans(store, run, observer)
    return state


def _known_run_uid(spec: RunSpec) -> str | None:
    return None if spec.lost else spec.run_uid


def _wait_until_stopped(store: Store, run: str, run_uid: str | None, observer: Observer | None) -> RunState:
    """Waits for the run's supervisor to finish the run, and takes over if there is none."""
    while True:
        state = follow(store, run, observer).state
        if state.finished and not state.live_machines and not may_have_unrecorded_machines(store, state):
            return state
        check_run_uid(store, run, run_uid)
        if lease.holder(store, run, store.now()):
            Clock().sleep(1)
            continue
        with suppress(AlreadySupervised):
            return supervise(store, run, observer=observer)


def _release_orphans(store: Store, run: str, observer: Observer | None) -> None:
    """Deletes the machines that a damaged journal has lost, which only the providers' listings still show."""

    def show(notice: Notice) -> None:
        if observer:
            observer(read_status(store, run), [notice])

    problems: list[str] = []
    orphans, census = find_orphans(store, problems.append)
    for problem in (*problems, *(unclaimed_advice(store, machine) for _, machine in census.unclaimed)):
        show(warning(problem))
    if not orphans:
        return
    names, other_runs = ", ".join(machine.name for _, machine in orphans), ", ".join(census.incomplete_runs)
    if other_runs:
        raise OrchError(
            f"{names} may still be billing. The damaged records of {run} and {other_runs} do not say whose that is. "
            f"Once {other_runs} has ended or is cancelled too, run `orch gc`."
        )
    show(Notice(f"Deleting {names}. If this is interrupted, run `orch gc`."))
    release_orphans(store, orphans)
    for _, machine in orphans:
        show(Notice(f"{machine.name} was in no run's records, and is now gone."))


def transfer_machine(store: Store, from_run: str, to_run: str) -> bool:
    """Transfers a finished run's idle machine to another run. Returns whether there was one."""
    clock = Clock(store)
    with Lease(store, from_run, clock) as from_lease, Lease(store, to_run, clock) as to_lease:
        from_journal, to_journal, now = Journal(from_lease), Journal(to_lease), clock.now()
        idle = [
            machine
            for machine in from_journal.state.live_machines
            if machine.role == "worker" and not machine.is_ending
        ]
        if not idle or not from_journal.state.finished:
            return False
        # The receiver records it first, so that a crash in between leaves the machine with two owners, never with none.
        to_journal.record_machine(idle[0].taken_over(now))
        from_journal.record_machine(idle[0].transferred_to(to_run, now))
        return True


def follow(store: Store, run: str, observer: Observer | None = None) -> Status:
    """Reports a run's status and notices to the observer until the run is finished or its supervisor is dead."""
    last_seq = load_state(store, run).seq
    while True:
        status = read_status(store, run)
        events = read_events(store, run, last_seq, status.state.run_uid)
        last_seq = events[-1].seq if events else last_seq
        if observer:
            observer(status, [event.notice for event in events if event.text])
        if not status.supervised:
            return status
        Clock().sleep(1)
