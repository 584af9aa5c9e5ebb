"""Start a supervisor for a run, stop the run, or pass its machine on."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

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
    may_lack_machines,
    read_events,
)
from orchestrator.runs.lease import Lease, Supervised
from orchestrator.runs.people import this_person
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import check_run_uid
from orchestrator.runs.records.layout import RunKeys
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
    """See a run to its end, from whatever state it is in. Raises Supervised if someone else is doing so."""
    load_any_spec(store, run)  # A mistyped name must not leave a lease behind.
    with Lease(store, run) as held:
        spec, journal = load_any_spec(store, run), Journal(held)
        was_finished = journal.state.finished
        if not ((journal.state.verdict and not may_lack_machines(store, journal.state)) or find_cancel(store, run)):
            load_spec(store, run).check_known()
        learns = spec.billed or spec.recipe.compute.market == "deadline"
        history = [state for state in all_states(store) if state.run != run] if learns else []
        supervisor = Supervisor(
            spec, journal, Providers(provider), own_machine=own_machine, keep_machine=keep_machine, history=history
        )
        with nullcontext() if spec.local and not spec.billed else staying_awake(), renewing_keys(spec, journal):
            state = supervisor.run(observer)
    if not was_finished:
        _after_finish(store, Status(spec, state, held.clock.now()), observer)
    return state


def attend(
    store: Store,
    run: str,
    *,
    detach: bool,
    observer: Observer | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Status:
    """The second half of a launch or a resume: supervise the run to its end, or hand it to a supervisor elsewhere."""
    if detach and has_work(read_status(store, run)):
        detach_supervisor(store, run, progress)
    else:
        supervise(store, run, observer=observer)
    return read_status(store, run)


def _after_finish(store: Store, status: Status, observer: Observer | None) -> None:
    if (problem := webhook.notify(status)) and observer:
        observer(status, [warning(problem)])
    with suppress(StoreError):
        list_statuses(store)  # Brings the index up to date, so that `status` never has many runs to read.
        if (status.spec.billed or not status.spec.local) and not status.spec.unknown_settings:
            record_run(store, status.spec, status.state)


def request_cancel(store: Store, run: str, keep_machine: bool = False, save: bool = True) -> None:
    codec.write(store, RunKeys(run).cancel, Cancel(save=save, keep_machine=keep_machine, by=this_person()))


def cancel(
    store: Store, run: str, *, save: bool = True, observer: Observer | None = None, run_uid: str | None = None
) -> RunState:
    """Return once the provider confirms that every machine is gone, doing the work if no supervisor does.

    `life` is that of the run which the caller means. Another run that has taken its name since is left alone.
    """
    check_run_uid(store, run, run_uid)
    run_uid, state = _run_uid(load_any_spec(store, run)), load_state(store, run)
    damaged = state.seq == 0 or may_lack_machines(store, state)
    try:
        if damaged or state.live_machines or not state.finished:
            request_cancel(store, run, save=save)
        state = _see_stopped(store, run, run_uid, observer)
    except StoreError as refusal:
        # No worker can save to a full store. After any other refusal it still may, unless no save is wanted.
        loses_nothing = isinstance(refusal, StoreFull) or (isinstance(refusal, StoreDenied) and not save)
        if loses_nothing and not lease.holder(store, run, store.now()):
            release_recorded(store, load_state(store, run, run_uid), refusal)
        raise
    if damaged:
        _release_orphans(store, run, observer)
    return state


def _run_uid(spec: RunSpec) -> str | None:
    return None if spec.lost else spec.run_uid


def _see_stopped(store: Store, run: str, run_uid: str | None, observer: Observer | None) -> RunState:
    while True:
        state = follow(store, run, observer).state  # Until its supervisor has finished or died.
        if state.finished and not state.live_machines and not may_lack_machines(store, state):
            return state
        check_run_uid(store, run, run_uid)
        if lease.holder(store, run, store.now()):
            Clock().sleep(1)
            continue
        with suppress(Supervised):
            return supervise(store, run, observer=observer)


def _release_orphans(store: Store, run: str, observer: Observer | None) -> None:
    """The providers' listings are the last witness of what damaged books have lost."""

    def tell(notice: Notice) -> None:
        if observer:
            observer(read_status(store, run), [notice])

    problems: list[str] = []
    unbooked, census = find_orphans(store, problems.append)
    for problem in (*problems, *(unclaimed_advice(store, machine) for _, machine in census.unclaimed)):
        tell(warning(problem))
    if not unbooked:
        return
    names, others = ", ".join(machine.name for _, machine in unbooked), ", ".join(census.unsure)
    if others:
        raise OrchError(
            f"{names} may still be billing. The damaged records of {run} and {others} do not say whose that is. "
            f"Once {others} has ended or is cancelled too, run `orch gc`."
        )
    tell(Notice(f"Deleting {names}. If this is interrupted, run `orch gc`."))
    release_orphans(store, unbooked)
    for _, machine in unbooked:
        tell(Notice(f"{machine.name} was on no run's books, and is now gone."))


def hand_over(store: Store, from_run: str, to_run: str) -> bool:
    """Move a finished run's idle machine to another's books. Returns whether there was one."""
    clock = Clock(store)
    with Lease(store, from_run, clock) as giving, Lease(store, to_run, clock) as taking:
        giver, taker, now = Journal(giving), Journal(taking), clock.now()
        kept = [m for m in giver.state.live_machines if m.role == "worker" and not m.is_ending]
        if not kept or not giver.state.finished:
            return False
        # The taker first: a crash in between leaves the machine with two owners, never with none.
        taker.update(kept[0].taken_over(now))
        giver.update(kept[0].transferred_to(to_run, now))
        return True


def follow(store: Store, run: str, observer: Observer | None = None) -> Status:
    """Until the run is finished or its supervisor is dead."""
    seen = load_state(store, run).seq
    while True:
        status = read_status(store, run)
        events = read_events(store, run, seen, status.state.run_uid)
        seen = events[-1].seq if events else seen
        if observer:
            observer(status, [event.notice for event in events if event.text])
        if not status.supervised:
            return status
        Clock().sleep(1)
