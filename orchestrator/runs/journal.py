"""A run's journal: its events in the store, and the summary that saves readers from applying them all."""

import re
from contextlib import suppress
from functools import reduce

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.messages.notices import Notice
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import NAME
from orchestrator.runs import requeue
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import RunDeleted, find_run_uid, find_spec, may_be_same_run
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event, RunState
from orchestrator.storage.base import Missing, Store, StoreError
from orchestrator.system.threads import in_parallel

# A summary grows with the number of attempts, so for each this many attempts, one more event passes without a new one.
_ATTEMPTS_PER_SKIPPED_SUMMARY = 20


# An event's file name holds its number, its writer's lease epoch and its run's UID.
_EVENT_NAME = re.compile(r"([0-9]{8})-[0-9]{6,}(?:\.([0-9a-f]+))?\.json")


def run_names(store: Store) -> list[str]:
    return [name for name in store.folders("") if NAME.fullmatch(name)]


def is_run(store: Store, folder: str) -> bool:
    """Returns whether a folder holds a run's records, intact or not."""
    try:
        if find_run_uid(store, folder):  # Other tools write a run.json too.
            return True
    except codec.NewerFormat:
        return True
    with suppress(Missing), store.open(RunKeys(folder).backup_spec):
        return True
    return bool(_event_keys(store, folder, 0, None) or layout.attempt_ids(store, folder))


def load_spec(store: Store, run: str) -> RunSpec:
    """Returns a run's spec. Raises DamagedRecord if the spec is lost, and InputError if there is no such run."""
    spec = load_any_spec(store, run)
    if spec.lost:
        raise codec.DamagedRecord(lost_spec_advice(store, run))
    return spec


def load_any_spec(store: Store, run: str) -> RunSpec:
    """Returns a run's spec, or a placeholder for a lost one, which is enough to show, stop and delete the run."""
    with suppress(codec.DamagedRecord):
        if spec := find_spec(store, run):
            return spec
    if NAME.fullmatch(run) and is_run(store, run):
        return RunSpec(recipe=Recipe(name=run), created_at=0, orch_version="", lost=True)
    hint = did_you_mean(run, set(run_names(store)) - {run}) or " Name its store with --store or ORCH_STORE."
    if run.endswith((".yaml", ".yml")):
        hint = " Give the run's name, not its recipe. `orch status` lists the runs."
    raise InputError(f"There is no run named {run} in {store.url}.{hint}")


def lost_spec_advice(store: Store, run: str) -> str:
    return (
        f"{store.url}/{RunKeys(run).spec} is missing or damaged, and there is no backup copy. Put a good copy back "
        f"to go on or export. Without one, `orch cancel {run}` still stops the run and `orch delete {run}` removes it."
    )


def read_events(store: Store, run: str, after_seq: int = 0, run_uid: str | None = None) -> list[Event]:
    """Returns the events after `after_seq`, with one placeholder for each stretch of lost events.

    Pass `run_uid` where it is known, which saves a request.
    """
    run_uid = run_uid or find_run_uid(store, run)
    keys = _event_keys(store, run, after_seq, run_uid)
    # A listing is not atomic, so a gap may only be an event that was written meanwhile.
    if keys and max(keys) - after_seq > len(keys):
        keys = _event_keys(store, run, after_seq, run_uid)
    stored = in_parallel(lambda key: codec.read_if_intact(store, key, Event), keys.values())
    events: list[Event] = []
    for seq, event in zip(keys, stored, strict=True):
        last_seq = events[-1].seq if events else after_seq
        if lost_count := seq - last_seq - bool(event):
            text = f"event {last_seq + 1} in {store.url}/{RunKeys(run).events} is missing or damaged."
            events.append(Event(seq=last_seq + lost_count, lost=lost_count, text=text, kind="warning"))
        events += [event] if event else []
    return events


def _event_keys(store: Store, run: str, after_seq: int, run_uid: str | None) -> dict[int, str]:
    """Returns the key of each event after `after_seq`, by the event's number.

    A replaced supervisor may write one last event, so that two share a number. Its successor's key sorts later, and
    wins.
    """
    folder = RunKeys(run).events
    entries = store.list(folder, f"{folder}{after_seq + 1:08d}")
    names = ((_EVENT_NAME.fullmatch(entry.key.removeprefix(folder)), entry.key) for entry in entries)
    return {int(name[1]): key for name, key in names if name and may_be_same_run(name[2], run_uid)}


def load_state(store: Store, run: str, run_uid: str | None = None) -> RunState:
    """Returns the run's state, with what a job at a cluster has done since the journal last heard of it."""
    return requeue.with_unrecorded_progress(store, _load_state_and_new_events(store, run, run_uid)[0])


def _load_state_and_new_events(store: Store, run: str, run_uid: str | None) -> tuple[RunState, list[Event]]:
    """Returns the run's state, and the events that had to be applied because the summary lacked them."""
    run_uid = run_uid or find_run_uid(store, run)
    state = codec.read_if_intact(store, RunKeys(run).summary, RunState)
    if state is None or not may_be_same_run(state.run_uid, run_uid):
        state = RunState(run=run)
    state = state.replace(run_uid=run_uid or state.run_uid)
    events = read_events(store, run, state.seq, state.run_uid)
    return reduce(RunState.apply, events, state), events


def unrecorded_attempts(store: Store, state: RunState) -> list[AttemptSpec]:
    """Returns the specs of the attempts and standbys that were launched, but whose events are lost."""
    recorded_ids, standby_ids = {attempt.id for attempt in state.attempts}, {standby.id for standby in state.standbys}

    def spec_of(keys: AttemptKeys) -> AttemptSpec | None:
        spec = codec.read_if_intact(store, keys.spec, AttemptSpec)
        return spec if spec or keys.attempt in standby_ids else codec.read_if_intact(store, keys.standby, AttemptSpec)

    unrecorded_ids = (
        attempt_id for attempt_id in layout.attempt_ids(store, state.run) if attempt_id not in recorded_ids
    )
    specs = (spec_of(AttemptKeys(state.run, attempt_id)) for attempt_id in unrecorded_ids)
    # An attempt that a job has gone on to by itself has no machine of its own, and no event was lost for it.
    return [spec for spec in specs if spec and not spec.first_id and may_be_same_run(spec.run_uid, state.run_uid)]


def may_have_unrecorded_machines(store: Store, state: RunState) -> bool:
    """Returns whether so many events are lost that the run could have a machine which its state does not show."""
    return bool((state.lost_events and not state.finished) or unrecorded_attempts(store, state))


def all_states(store: Store, limit: int = 50) -> list[RunState]:
    """Returns the summaries of the most recent runs, leaving out those that cannot be read."""

    def read(key: str) -> RunState | None:
        with suppress(codec.DamagedRecord, codec.NewerFormat):
            return codec.read_optional(store, key, RunState)
        return None

    entries = sorted(store.list(layout.SUMMARIES), key=lambda entry: entry.modified_at)[-limit:]
    return [state for entry in entries if (state := read(entry.key))]


class Journal:
    """Records a run's events and keeps its state up to date. Only the holder of the run's lease has one."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.state, after_summary = _load_state_and_new_events(lease.store, lease.run, lease.run_uid)
        # The previous supervisor may have missed the store's answer to its last event, and be about to write another
        # with the same number. So that event is written again under this lease's higher epoch, before the first new
        # one.
        self._inherited_event = after_summary[-1] if after_summary and not after_summary[-1].lost else None
        self.pending_notices: list[Notice] = []  # Notices wait here until the supervisor's observer shows them.
        self._summary_seq, self._lapses = 0, lease.lapses

    def record(self, event: Event) -> None:
        """Stores an event and applies it. The state changes only once the store has the event."""
        store, keys = self.lease.store, RunKeys(self.lease.run)
        self.lease.renew_if_due()
        self._check_no_successor_wrote()
        if self._inherited_event:
            self._write(self._inherited_event)
            self._inherited_event = None
        self._write(event := event.replace(seq=self.state.seq + 1, at=self.lease.clock.now()))
        self.state = self.state.apply(event)
        if event.text:
            self.pending_notices.append(event.notice)
        summary_is_due = self.state.seq - self._summary_seq > len(self.state.attempts) // _ATTEMPTS_PER_SKIPPED_SUMMARY
        if summary_is_due or self.state.finished or event.resumed:
            with suppress(StoreError):  # Readers apply whatever events the summary lacks.
                self.lease.renew_if_due()
                codec.write(store, keys.summary, self.state)
                self._summary_seq = self.state.seq

    def record_machine(self, machine: Machine, text: str = "") -> None:
        """Records a machine as it is after a transition."""
        self.record(Event(machine=machine, text=text))

    def record_notice(self, notice: Notice) -> None:
        """Records a notice that changes nothing in the run's state."""
        self.record(Event(text=notice.text, kind=notice.kind))

    def _check_no_successor_wrote(self) -> None:
        """After a lapse of the lease, raises AlreadySupervised if another supervisor has written events meanwhile."""
        lease, lapses = self.lease, self.lease.lapses
        if lapses > self._lapses:
            later = _event_keys(lease.store, lease.run, self.state.seq, self.state.run_uid)
            if any(key > self._key(seq) for seq, key in later.items()):
                raise AlreadySupervised(lease.run)
            self._lapses = lapses

    def _key(self, seq: int) -> str:
        run_uid = f".{self.state.run_uid}" if self.state.run_uid else ""
        return f"{RunKeys(self.lease.run).events}{seq:08d}-{self.lease.epoch:06d}{run_uid}.json"

    def _write(self, event: Event) -> None:
        store, key = self.lease.store, self._key(event.seq)
        codec.write(store, key, event)
        try:
            with suppress(StoreError):
                self.lease.renew_if_due()
        except RunDeleted:  # The run was deleted while this computer slept in the middle of the write.
            with suppress(StoreError):
                store.delete([key])
            raise
