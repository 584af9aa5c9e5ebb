"""A run's events in the store, and the summary that saves readers from folding them all."""

import re
from contextlib import suppress
from functools import reduce

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.messages.notices import Notice
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import NAME
from orchestrator.runs.lease import Lease, Supervised
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import RunDeleted, find_run_uid, find_spec, may_be_same
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event, RunState
from orchestrator.storage.base import Missing, Store, StoreError
from orchestrator.system.threads import in_parallel

_ATTEMPTS_PER_SKIPPED_SUMMARY = 20  # A summary grows with the attempts, so it is written that much less often.


_EVENT = re.compile(r"([0-9]{8})-[0-9]{6,}(?:\.([0-9a-f]+))?\.json")  # Its number, its writer's epoch, its run's life.


def run_names(store: Store) -> list[str]:
    return [name for name in store.folders("") if NAME.fullmatch(name)]


def is_run(store: Store, folder: str) -> bool:
    """Whether it holds a run's own records, whole or not."""
    try:
        if find_run_uid(store, folder):  # Other tools write a run.json too.
            return True
    except codec.NewerFormat:
        return True
    with suppress(Missing), store.open(RunKeys(folder).backup_spec):
        return True
    return bool(_event_keys(store, folder, 0, None) or layout.attempt_ids(store, folder))


def load_spec(store: Store, run: str) -> RunSpec:
    spec = load_any_spec(store, run)
    if spec.lost:
        raise codec.DamagedRecord(lost_spec_advice(store, run))
    return spec


def load_any_spec(store: Store, run: str) -> RunSpec:
    """With a stand-in for a lost one, which is enough to show the run, stop it and delete it."""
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
        f"{store.url}/{RunKeys(run).spec} is missing or damaged, and there is no spare copy. Put a good copy back "
        f"to go on or export. Without one, `orch cancel {run}` still stops the run and `orch delete {run}` removes it."
    )


def read_events(store: Store, run: str, after_seq: int = 0, run_uid: str | None = None) -> list[Event]:
    """An event that says so stands in for each stretch of lost ones. Pass the run's life where it is at hand."""
    run_uid = run_uid or find_run_uid(store, run)
    keys = _event_keys(store, run, after_seq, run_uid)
    if keys and max(keys) - after_seq > len(keys):  # A listing is no snapshot.
        keys = _event_keys(store, run, after_seq, run_uid)
    found = in_parallel(lambda key: codec.read_if_whole(store, key, Event), keys.values())
    events: list[Event] = []
    for seq, event in zip(keys, found, strict=True):
        last = events[-1].seq if events else after_seq
        if lost := seq - last - bool(event):
            text = f"event {last + 1} in {store.url}/{RunKeys(run).events} is missing or damaged."
            events.append(Event(seq=last + lost, lost=lost, text=text, kind="warning"))
        events += [event] if event else []
    return events


def _event_keys(store: Store, run: str, after_seq: int, run_uid: str | None) -> dict[int, str]:
    """A replaced supervisor can get one last event in. The key of its successor's sorts later, and wins."""
    folder = RunKeys(run).events
    entries = store.list(folder, f"{folder}{after_seq + 1:08d}")
    names = ((_EVENT.fullmatch(entry.key.removeprefix(folder)), entry.key) for entry in entries)
    return {int(name[1]): key for name, key in names if name and may_be_same(name[2], run_uid)}


def load_state(store: Store, run: str, run_uid: str | None = None) -> RunState:
    return _fold(store, run, run_uid)[0]


def _fold(store: Store, run: str, run_uid: str | None) -> tuple[RunState, list[Event]]:
    """And the events that the summary lacked."""
    run_uid = run_uid or find_run_uid(store, run)
    state = codec.read_if_whole(store, RunKeys(run).summary, RunState)
    if state is None or not may_be_same(state.run_uid, run_uid):
        state = RunState(run=run)
    state = state.replace(run_uid=run_uid or state.run_uid)
    events = read_events(store, run, state.seq, state.run_uid)
    return reduce(RunState.apply, events, state), events


def unrecorded_attempts(store: Store, state: RunState) -> list[AttemptSpec]:
    """Those that were launched, by their own records, but whose events are lost. Spares are among them."""
    machine_record, standbys = {attempt.id for attempt in state.attempts}, {standby.id for standby in state.standbys}

    def spec_of(keys: AttemptKeys) -> AttemptSpec | None:
        spec = codec.read_if_whole(store, keys.spec, AttemptSpec)
        return spec if spec or keys.attempt in standbys else codec.read_if_whole(store, keys.standby, AttemptSpec)

    unbooked = (each for each in layout.attempt_ids(store, state.run) if each not in machine_record)
    specs = (spec_of(AttemptKeys(state.run, each)) for each in unbooked)
    return [spec for spec in specs if spec and may_be_same(spec.run_uid, state.run_uid)]


def may_lack_machines(store: Store, state: RunState) -> bool:
    """Whether so much is lost that the run could have a machine which is not on its books."""
    return bool((state.lost_events and not state.finished) or unrecorded_attempts(store, state))


def all_states(store: Store, limit: int = 50) -> list[RunState]:
    """The summaries of the most recent runs. Those that cannot be read are left out."""

    def read(key: str) -> RunState | None:
        with suppress(codec.DamagedRecord, codec.NewerFormat):
            return codec.read_optional(store, key, RunState)
        return None

    entries = sorted(store.list(layout.SUMMARIES), key=lambda entry: entry.modified_at)[-limit:]
    return [state for entry in entries if (state := read(entry.key))]


class Journal:
    """Writes events, for the holder of the run's lease."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.state, unsummed = _fold(lease.store, lease.run, lease.run_uid)
        # Its writer may have missed the store's answer, and be about to write another in its place.
        self._inherited = unsummed[-1] if unsummed and not unsummed[-1].lost else None
        self.news: list[Notice] = []  # These wait here until someone shows them.
        self._summary_seq, self._lapses = 0, lease.lapses

    def record(self, event: Event) -> None:
        """The state changes only once the store has the event."""
        store, keys = self.lease.store, RunKeys(self.lease.run)
        self.lease.keep()
        self._check_no_successor_wrote()
        if self._inherited:
            self._write(self._inherited)
            self._inherited = None
        self._write(event := event.replace(seq=self.state.seq + 1, at=self.lease.clock.now()))
        self.state = self.state.apply(event)
        if event.text:
            self.news.append(event.notice)
        due = self.state.seq - self._summary_seq > len(self.state.attempts) // _ATTEMPTS_PER_SKIPPED_SUMMARY
        if due or self.state.finished or event.resumed:
            with suppress(StoreError):  # Readers fold whatever the summary lacks.
                self.lease.keep()
                codec.write(store, keys.summary, self.state)
                self._summary_seq = self.state.seq

    def update(self, machine: Machine, text: str = "") -> None:
        """Records a machine as it is after a transition."""
        self.record(Event(machine=machine, text=text))

    def tell(self, notice: Notice) -> None:
        """Records a notice that changes nothing in the run's state."""
        self.record(Event(text=notice.text, kind=notice.kind))

    def _check_no_successor_wrote(self) -> None:
        lease, lapses = self.lease, self.lease.lapses
        if lapses > self._lapses:
            later = _event_keys(lease.store, lease.run, self.state.seq, self.state.run_uid)
            if any(key > self._key(seq) for seq, key in later.items()):
                raise Supervised(lease.run)
            self._lapses = lapses

    def _key(self, seq: int) -> str:
        run_uid = f".{self.state.run_uid}" if self.state.run_uid else ""
        return f"{RunKeys(self.lease.run).events}{seq:08d}-{self.lease.epoch:06d}{run_uid}.json"

    def _write(self, event: Event) -> None:
        store, key = self.lease.store, self._key(event.seq)
        codec.write(store, key, event)
        try:
            with suppress(StoreError):
                self.lease.keep()
        except RunDeleted:  # This computer slept with the event on its way.
            with suppress(StoreError):
                store.delete([key])
            raise
