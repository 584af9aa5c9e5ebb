"""A run's state, and the events that it is folded from."""

from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import model_validator

from orchestrator.messages.notices import Notice, NoticeKind
from orchestrator.runs.records import migrations
from orchestrator.runs.records.codec import Record, Value, or_else, stored_as
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import STEPS_TO_MEASURE, WARM_UP_STEPS, Cause, Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.refusals import Refused
from orchestrator.runs.records.spec import RunSpec

_GAP_S = 300.0
_KEPT = 16


class Mark(NamedTuple):
    at: float
    step: int


def with_mark(marks: tuple[Mark, ...], new: Mark) -> tuple[Mark, ...]:
    """They thin out with age, and the first one stays."""
    if marks and (new.at - marks[-1].at < _GAP_S or new.step <= marks[-1].step):
        return marks
    marks = (*marks, new)
    if len(marks) <= _KEPT:
        return marks

    def gap_for_its_age(index: int) -> float:
        return (marks[index + 1].at - marks[index - 1].at) / (new.at - marks[index].at)

    dropped = min(range(1, _KEPT), key=gap_for_its_age)
    return marks[:dropped] + marks[dropped + 1 :]


Verdict = Literal["succeeded", "failed", "cancelled", "over_budget"]
State = Literal["pending", "running", "recovering"] | Verdict
Ending = Literal[
    "succeeded",
    "preempted",
    "cancelled",
    "over_budget",
    "moved",
    "crashed",
    "hung",
    "out_of_memory",
    "bad_host",
    "store_failed",
    "launch_failed",
    "failed",
]
REFUSALS_KEPT = 400


class Attempt(Value):
    id: str
    machine: str
    candidate: Annotated[Candidate, stored_as("option")]
    ranks: int = 1
    started_at: float  # When it was asked for; set-up comes first.
    from_step: int = 0  # As expected at launch, then as the worker reports it.
    ended: Annotated[Ending | None, or_else("failed")] = None
    ended_at: float | None = None
    message: str = ""
    heartbeat: Annotated[Heartbeat | None, stored_as("beat")] = None  # The last one that was recorded.
    marks: tuple[Mark, ...] = ()  # From the end of its warm-up.
    standby: Annotated[bool, stored_as("spare")] = (
        False  # It is no attempt yet, or never became one: its machine prepares while another trains.
    )
    prepared_for: str | None = None  # A spare's: the digest of the run's spec.
    took_over_at: float | None = None  # When it ceased to be a spare.

    @property
    def step(self) -> int:
        return max(self.from_step, self.heartbeat.step) if self.heartbeat else self.from_step

    @property
    def result_step(self) -> int:
        """Of what it delivered, if it succeeded."""
        return (self.heartbeat and self.heartbeat.result_step) or self.step

    @property
    def cause(self) -> Cause | None:
        return self.heartbeat.outcome.cause if self.heartbeat and self.heartbeat.outcome else None

    @property
    def setup_s(self) -> float | None:
        """From the request for its machine to its first step, without a spare's wait."""
        since = self.heartbeat.training_since if self.heartbeat else None
        return None if since is None else max(0.0, since - self.started_at - self.waited_s)

    @property
    def waited_s(self) -> float:
        """As a spare that was ready."""
        ready_at = self.heartbeat.ready_at if self.heartbeat else None
        return max(0.0, self.took_over_at - ready_at) if ready_at and self.took_over_at else 0.0

    @property
    def measured_step_s(self) -> float | None:
        return self.heartbeat.step_s if self.heartbeat and self.step - self.from_step >= STEPS_TO_MEASURE else None

    def with_heartbeat(self, heartbeat: Heartbeat) -> "Attempt":
        from_step, marks = self.from_step if heartbeat.from_step is None else heartbeat.from_step, self.marks
        if heartbeat.stepped_at and heartbeat.step - from_step >= WARM_UP_STEPS:
            marks = with_mark(marks, Mark(heartbeat.stepped_at, heartbeat.step))
        return self.replace(heartbeat=heartbeat, from_step=from_step, marks=marks)


class UserAction(Value):
    """What a person did to a run."""

    what: str  # launched, resumed or cancelled.
    by: str
    at: float


class Event(Record):
    """What changed. Attempts and machines replace the ones of the same id."""

    seq: int = 0
    at: float = 0.0
    text: str = ""  # For people; empty for bookkeeping.
    kind: Annotated[NoticeKind, or_else("info")] = "info"  # This says how the text is shown.
    state: State | None = None
    verdict: Verdict | None = None
    resumed: bool = False
    act: UserAction | None = None
    attempt: Attempt | None = None
    machine: Machine | None = None
    refused: Refused | None = None
    withdrawn: str | None = None  # An attempt whose machine never came to exist.
    checkpoint_step: int | None = None
    lost: int = 0  # It stands in for so many events that cannot be read.

    _migrate = model_validator(mode="before")(migrations.migrate_event)

    @property
    def notice(self) -> Notice:
        return Notice(self.text, self.kind)


class RunState(Record):
    run: str
    run_uid: Annotated[str | None, stored_as("life")] = None
    seq: int = 0  # Of the last event in it.
    lost_events: int = 0
    state: State = "pending"
    verdict: Verdict | None = None  # The state to be, once every machine is confirmed gone.
    message: str = ""  # Why that verdict.
    resumed_at: float = 0.0  # Failures before this do not count against the run.
    updated_at: float = 0.0
    checkpoint_step: int = 0
    attempts: tuple[Attempt, ...] = ()
    standbys: Annotated[tuple[Attempt, ...], stored_as("spares")] = ()  # Those that were given up, and the present one.
    machines: tuple[Machine, ...] = ()
    refusals: tuple[Refused, ...] = ()
    acts: tuple[UserAction, ...] = ()  # Since the launch.

    @property
    def finished(self) -> bool:
        return self.state == self.verdict

    @property
    def active(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended is None else None

    @property
    def standby(self) -> Attempt | None:
        return self.standbys[-1] if self.standbys and self.standbys[-1].ended is None else None

    @property
    def under_way(self) -> list[Attempt]:
        return [each for each in (self.active, self.standby) if each]

    @property
    def step(self) -> int:
        return self.attempts[-1].step if self.attempts else 0

    @property
    def result_step(self) -> int | None:
        """Returns the step whose model the run has delivered, if it has."""
        return self.attempts[-1].result_step if self.attempts and self.attempts[-1].ended == "succeeded" else None

    @property
    def live_machines(self) -> list[Machine]:
        """Those that may still be billing."""
        return [machine for machine in self.machines if machine.gone_at is None]

    @property
    def offers(self) -> dict[str, Offer]:
        """By machine, at the price that is paid, which an attempt's option does not know."""
        return {machine.name: machine.offer for machine in self.machines}

    def kept_until(self, now: float) -> float | None:
        """While the last attempt's worker has failed, and stays on a machine that the run still has."""
        last = self.attempts[-1] if self.attempts else None
        if not (last and last.heartbeat and last.heartbeat.stays_until and (last.ended_at or 0) > self.resumed_at):
            return None
        machine = next((each for each in self.live_machines if each.name == last.machine and not each.is_ending), None)
        until = min(last.heartbeat.stays_until, machine.expires_at or last.heartbeat.stays_until) if machine else now
        return until if now < until else None

    def total_steps(self, spec: RunSpec) -> int | None:
        """As planned, or as a command last reported."""
        reported = (attempt.heartbeat.total_steps for attempt in reversed(self.attempts) if attempt.heartbeat)
        return spec.total_steps or next(filter(None, reported), None)

    def machine(self, name: str) -> Machine:
        return next(machine for machine in reversed(self.machines) if machine.name == name)

    def with_heartbeat(self, attempt: str, heartbeat: Heartbeat) -> "RunState":
        """With a newer heartbeat than the recorded one. Heartbeats are too many to be events."""
        if self.standby and self.standby.id == attempt:
            return self.replace(standbys=(*self.standbys[:-1], self.standby.with_heartbeat(heartbeat)))
        return self.replace(
            attempts=tuple(a.with_heartbeat(heartbeat) if a.id == attempt else a for a in self.attempts)
        )

    def last_attempt_on(self, machine: str) -> Attempt | None:
        """Or the spare that it is, or was."""
        return next((each for each in reversed((*self.standbys, *self.attempts)) if each.machine == machine), None)

    def under_way_on(self, machine: str) -> Attempt | None:
        return next((each for each in self.under_way if each.machine == machine), None)

    def apply(self, event: Event) -> "RunState":
        if event.lost:
            return self.replace(seq=event.seq, lost_events=self.lost_events + event.lost)
        event = self._completed(event) if self.lost_events else event
        changes: dict[str, object] = {"seq": event.seq, "updated_at": event.at}
        if event.resumed:
            changes |= {"verdict": None, "message": "", "resumed_at": event.at}
        if event.state:
            changes["state"] = event.state
        if event.verdict:
            changes |= {"verdict": event.verdict, "message": event.text}
        if event.act:
            changes["acts"] = (*self.acts, event.act)
        if event.checkpoint_step is not None:
            changes["checkpoint_step"] = event.checkpoint_step
        if event.attempt and event.attempt.standby:
            changes["standbys"] = tuple(({s.id: s for s in self.standbys} | {event.attempt.id: event.attempt}).values())
        elif event.attempt:
            changes["standbys"] = tuple(standby for standby in self.standbys if standby.id != event.attempt.id)
            by_id = {attempt.id: attempt for attempt in self.attempts} | {event.attempt.id: event.attempt}
            # One whose events were lost may be booked after its successors.
            ids = sorted(by_id, key=attempt_number) if self.lost_events else by_id
            changes["attempts"] = tuple(by_id[each] for each in ids)
        if event.machine:
            by_name = {machine.name: machine for machine in self.machines} | {event.machine.name: event.machine}
            used = {each.machine for each in (*self.attempts, *self.standbys) if each.id != event.withdrawn}
            changes["machines"] = tuple(  # Refused launches would otherwise pile up.
                m for m in by_name.values() if m.gone_at is None or m.billed_from is not None or m.name in used
            )
        if event.refused:
            older, recent = self.refusals[:-REFUSALS_KEPT], self.refusals[-REFUSALS_KEPT:]
            changes["refusals"] = (*(old for old in older if old.scope), *recent, event.refused)
        if event.withdrawn:
            changes["attempts"] = tuple(attempt for attempt in self.attempts if attempt.id != event.withdrawn)
            changes["standbys"] = tuple(standby for standby in self.standbys if standby.id != event.withdrawn)
        return self.model_copy(update=changes)

    def _completed(self, event: Event) -> Event:
        """With what it shows that the lost events before it must have said."""
        attempt = event.attempt
        if attempt and not event.machine and attempt.machine not in self.offers:
            machine = Machine(name=attempt.machine, offer=attempt.candidate.offer, requested_at=attempt.started_at)
            event = event.replace(machine=machine.replace(priced=False))
        if attempt and not attempt.ended and self.verdict:
            event = event.replace(resumed=True, state=event.state or "recovering", at=min(event.at, attempt.started_at))
        if event.state in get_args(Verdict) and event.state != self.verdict:
            event = event.replace(verdict=event.state)
        return event
