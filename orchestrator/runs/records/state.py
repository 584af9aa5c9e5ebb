"""A run's state, and the journal events from which it is computed."""

from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import model_validator

from orchestrator.messages.notices import Notice, NoticeKind
from orchestrator.runs.records import migrations
from orchestrator.runs.records.codec import Record, Value, or_fallback, stored_as
from orchestrator.runs.records.cooldown import Cooldown
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import STEPS_TO_MEASURE, WARM_UP_STEPS, Cause, Heartbeat, Outcome
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.refusals import RefusedLaunch
from orchestrator.runs.records.spec import RunSpec

_MIN_MARK_GAP_S = 300.0
_MAX_MARKS = 16


class ProgressMark(NamedTuple):
    """The step that an attempt had reached at some time. A series of marks shows how its speed has changed."""

    at: float
    step: int


def add_progress_mark(marks: tuple[ProgressMark, ...], new: ProgressMark) -> tuple[ProgressMark, ...]:
    """Returns the marks with a new one added. Older marks are thinned out, but the first always stays."""
    if marks and (new.at - marks[-1].at < _MIN_MARK_GAP_S or new.step <= marks[-1].step):
        return marks
    marks = (*marks, new)
    if len(marks) <= _MAX_MARKS:
        return marks

    def gap_for_its_age(index: int) -> float:
        return (marks[index + 1].at - marks[index - 1].at) / (new.at - marks[index].at)

    dropped = min(range(1, _MAX_MARKS), key=gap_for_its_age)
    return marks[:dropped] + marks[dropped + 1 :]


# A verdict says how a run ends, and becomes its state once all of its machines are gone.
Verdict = Literal["succeeded", "failed", "cancelled", "over_budget"]
State = Literal["pending", "running", "recovering"] | Verdict
# An ending says how one attempt ended.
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
REFUSALS_KEPT = 400  # The state keeps this many recent refusals, and older ones only if they rule offers out.
ENDINGS_BY_STOP_REASON: dict[str | None, Ending] = {"cancel": "cancelled", "budget": "over_budget", "move": "moved"}


def ending_of(outcome: Outcome) -> Ending:
    """Returns the ending that the journal records for a worker's outcome."""
    match outcome.kind:
        case "stopped":
            return ENDINGS_BY_STOP_REASON.get(outcome.stop_reason, "preempted")
        case "killed":
            return "preempted"
        case "error":
            return "failed"
        case kind:
            return kind


class Attempt(Value):
    """One try at running the job on one machine, or a standby that may become the next try."""

    id: str
    machine: str
    candidate: Annotated[Candidate, stored_as("option")]
    ranks: int = 1
    started_at: float  # This is the time of the request, so the set-up comes after it.
    from_step: int = 0  # This is the expected step at the launch, until the worker reports the real one.
    ended: Annotated[Ending | None, or_fallback("failed")] = None
    ended_at: float | None = None
    message: str = ""
    heartbeat: Annotated[Heartbeat | None, stored_as("beat")] = None  # This is the latest one known.
    marks: tuple[ProgressMark, ...] = ()  # They begin after the warm-up steps.
    # Its machine prepares while another trains. This stays True if the standby is never promoted.
    standby: Annotated[bool, stored_as("spare")] = False
    prepared_for: str | None = None  # For a standby, this is the digest of the run's spec at its launch.
    took_over_at: float | None = None  # A standby was promoted at this time.

    @property
    def step(self) -> int:
        return max(self.from_step, self.heartbeat.step) if self.heartbeat else self.from_step

    @property
    def result_step(self) -> int:
        """The step of the model that the attempt delivered, if it succeeded."""
        return (self.heartbeat and self.heartbeat.result_step) or self.step

    @property
    def success_message(self) -> str:
        """The message of a run that this attempt has finished."""
        best = f" The result is step {self.result_step:,}, the best on held-out rows." * (self.result_step != self.step)
        return f"Finished at step {self.step:,}.{best}" if self.step else "Finished."

    @property
    def cause(self) -> Cause | None:
        return self.heartbeat.outcome.cause if self.heartbeat and self.heartbeat.outcome else None

    @property
    def setup_s(self) -> float | None:
        """The time from the request for its machine to its first step, without any wait in a queue or as a standby."""
        since = self.heartbeat.training_since if self.heartbeat else None
        return None if since is None else max(0.0, since - self.started_at - self.queued_s - self.waited_s)

    @property
    def is_queued(self) -> bool:
        """Whether it is under way at a cluster, and has not reported from an allocation yet."""
        return self.candidate.offer.capabilities.queued and not (self.heartbeat or self.ended)

    @property
    def queued_s(self) -> float:
        """The time that it spent in a cluster's queue, once it has had its allocation."""
        if not (self.heartbeat and self.candidate.offer.capabilities.queued):
            return 0.0
        return max(0.0, self.heartbeat.set_up_began_at - self.started_at)

    @property
    def waited_s(self) -> float:
        """The time that it spent as a ready standby, waiting for its promotion."""
        ready_at = self.heartbeat.ready_at if self.heartbeat else None
        return max(0.0, self.took_over_at - ready_at) if ready_at and self.took_over_at else 0.0

    @property
    def measured_step_s(self) -> float | None:
        return self.heartbeat.step_s if self.heartbeat and self.step - self.from_step >= STEPS_TO_MEASURE else None

    def with_heartbeat(self, heartbeat: Heartbeat) -> "Attempt":
        from_step, marks = self.from_step if heartbeat.from_step is None else heartbeat.from_step, self.marks
        if heartbeat.stepped_at and heartbeat.step - from_step >= WARM_UP_STEPS:
            marks = add_progress_mark(marks, ProgressMark(heartbeat.stepped_at, heartbeat.step))
        return self.replace(heartbeat=heartbeat, from_step=from_step, marks=marks)


class UserAction(Value):
    """What a person did to a run."""

    what: str  # This is "launched", "resumed" or "cancelled".
    by: str
    at: float


class Event(Record):
    """One change in a run's journal. Its attempt and its machine replace those of the same id or name in the state."""

    seq: int = 0
    at: float = 0.0
    text: str = ""  # This is shown to the user. It is empty for an event that is not worth showing.
    kind: Annotated[NoticeKind, or_fallback("info")] = "info"  # This says how the text is shown.
    state: State | None = None
    verdict: Verdict | None = None
    resumed: bool = False
    act: UserAction | None = None
    attempt: Attempt | None = None
    machine: Machine | None = None
    refused: RefusedLaunch | None = None
    withdrawn: str | None = None  # This is the id of an attempt to remove, because its machine was never created.
    checkpoint_step: int | None = None
    lost: int = 0  # If this is not 0, the event is a placeholder for this many events that cannot be read.

    _migrate = model_validator(mode="before")(migrations.migrate_event)

    @property
    def notice(self) -> Notice:
        return Notice(self.text, self.kind)


class RunState(Record):
    """The result of applying all of a run's events in order. It is also stored, as the run's summary."""

    run: str
    run_uid: Annotated[str | None, stored_as("life")] = None
    seq: int = 0  # This is the number of the last event that was applied.
    lost_events: int = 0
    state: State = "pending"
    # This becomes the state once every machine is confirmed gone.
    verdict: Verdict | None = None
    message: str = ""  # This gives the reason for the verdict.
    resumed_at: float = 0.0  # Failures before this do not count against the run.
    updated_at: float = 0.0
    checkpoint_step: int = 0
    attempts: tuple[Attempt, ...] = ()
    # These are the standbys that were given up, and the present one. A promoted standby moves to `attempts`.
    standbys: Annotated[tuple[Attempt, ...], stored_as("spares")] = ()
    machines: tuple[Machine, ...] = ()
    refusals: tuple[RefusedLaunch, ...] = ()
    acts: tuple[UserAction, ...] = ()  # The launch itself is not among these.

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
        """The active attempt and the present standby, as far as they exist."""
        return [attempt for attempt in (self.active, self.standby) if attempt]

    @property
    def step(self) -> int:
        return self.attempts[-1].step if self.attempts else 0

    @property
    def result_step(self) -> int | None:
        """The step of the model that the run has delivered, or None if it has not succeeded."""
        return self.attempts[-1].result_step if self.attempts and self.attempts[-1].ended == "succeeded" else None

    @property
    def live_machines(self) -> list[Machine]:
        """The machines that may still be billing."""
        return [machine for machine in self.machines if machine.is_live]

    @property
    def offers(self) -> dict[str, Offer]:
        """Each machine's offer by the machine's name. It has the price really paid, which a candidate's offer lacks."""
        return {machine.name: machine.offer for machine in self.machines}

    def kept_until(self, now: float) -> float | None:
        """Returns until when the failed last attempt's machine is kept for inspection, or None if it is not kept."""
        last = self.attempts[-1] if self.attempts else None
        if not (last and last.heartbeat and last.heartbeat.stays_until and (last.ended_at or 0) > self.resumed_at):
            return None
        usable = (machine for machine in self.live_machines if machine.name == last.machine and not machine.is_ending)
        machine = next(usable, None)
        until = min(last.heartbeat.stays_until, machine.expires_at or last.heartbeat.stays_until) if machine else now
        return until if now < until else None

    def total_steps(self, spec: RunSpec) -> int | None:
        """Returns the step at which the run is expected to end, as far as that is known."""
        if spec.recipe.train.has_auto_steps:
            heartbeat = self._cooldown_heartbeat(spec)
            expected = heartbeat.total_steps if heartbeat else spec.planned_steps
            return self.cooldown(spec).last_step or expected or spec.total_steps
        reported = (attempt.heartbeat.total_steps for attempt in reversed(self.attempts) if attempt.heartbeat)
        return spec.total_steps or next(filter(None, reported), None)

    def cooldown(self, spec: RunSpec) -> Cooldown:
        """Returns the cooldown that is in force, as the workers have reported it."""
        heartbeat = self._cooldown_heartbeat(spec)
        return (heartbeat and heartbeat.cooldown) or Cooldown()

    def _cooldown_heartbeat(self, spec: RunSpec) -> Heartbeat | None:
        """Returns the latest heartbeat that says whether the run cools down, unless the run was extended since."""
        for attempt in reversed(self.attempts if spec.recipe.train.cools_down else ()):
            if (heartbeat := attempt.heartbeat) and heartbeat.cooldown:
                return heartbeat if heartbeat.cooldown.extensions == spec.extensions else None
        return None

    def machine(self, name: str) -> Machine:
        return next(machine for machine in reversed(self.machines) if machine.name == name)

    def with_heartbeat(self, attempt_id: str, heartbeat: Heartbeat) -> "RunState":
        """Returns the state with an attempt's newer heartbeat. Heartbeats are too frequent to be stored as events."""
        if self.standby and self.standby.id == attempt_id:
            return self.replace(standbys=(*self.standbys[:-1], self.standby.with_heartbeat(heartbeat)))
        return self.replace(
            attempts=tuple(
                attempt.with_heartbeat(heartbeat) if attempt.id == attempt_id else attempt for attempt in self.attempts
            )
        )

    def with_machine(self, machine: Machine) -> "RunState":
        return self.replace(machines=tuple(machine if old.name == machine.name else old for old in self.machines))

    def first_attempt_on(self, machine: str) -> Attempt | None:
        """Returns the earliest attempt on a machine, leaving out a standby that has not been promoted."""
        return next((attempt for attempt in self.attempts if attempt.machine == machine), None)

    def last_attempt_on(self, machine: str) -> Attempt | None:
        """Returns the latest attempt on a machine, or else the latest standby on it."""
        return next(
            (attempt for attempt in reversed((*self.standbys, *self.attempts)) if attempt.machine == machine), None
        )

    def under_way_on(self, machine: str) -> Attempt | None:
        return next((attempt for attempt in self.under_way if attempt.machine == machine), None)

    def apply(self, event: Event) -> "RunState":
        if event.lost:
            return self.replace(seq=event.seq, lost_events=self.lost_events + event.lost)
        event = self._with_implied_changes(event) if self.lost_events else event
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
            by_id = {standby.id: standby for standby in self.standbys} | {event.attempt.id: event.attempt}
            changes["standbys"] = tuple(by_id.values())
        elif event.attempt:
            changes["standbys"] = tuple(standby for standby in self.standbys if standby.id != event.attempt.id)
            by_id = {attempt.id: attempt for attempt in self.attempts} | {event.attempt.id: event.attempt}
            # An attempt whose events were lost may be recorded again after its successors.
            ids = sorted(by_id, key=attempt_number) if self.lost_events else by_id
            changes["attempts"] = tuple(by_id[attempt_id] for attempt_id in ids)
        if event.machine:
            by_name = {machine.name: machine for machine in self.machines} | {event.machine.name: event.machine}
            used = {attempt.machine for attempt in (*self.attempts, *self.standbys) if attempt.id != event.withdrawn}
            # Machines that never existed are dropped, since refused launches would otherwise pile up.
            changes["machines"] = tuple(
                machine
                for machine in by_name.values()
                if machine.is_live or machine.billed_from is not None or machine.name in used
            )
        if event.refused:
            older, recent = self.refusals[:-REFUSALS_KEPT], self.refusals[-REFUSALS_KEPT:]
            changes["refusals"] = (*(old for old in older if old.scope), *recent, event.refused)
        if event.withdrawn:
            changes["attempts"] = tuple(attempt for attempt in self.attempts if attempt.id != event.withdrawn)
            changes["standbys"] = tuple(standby for standby in self.standbys if standby.id != event.withdrawn)
        return self.model_copy(update=changes)

    def _with_implied_changes(self, event: Event) -> Event:
        """Returns the event with the changes added that the lost events before it must have made."""
        attempt = event.attempt
        if attempt and not event.machine and attempt.machine not in self.offers:
            machine = Machine(name=attempt.machine, offer=attempt.candidate.offer, requested_at=attempt.started_at)
            event = event.replace(machine=machine.replace(priced=False))
        if attempt and not attempt.ended and self.verdict:
            event = event.replace(resumed=True, state=event.state or "recovering", at=min(event.at, attempt.started_at))
        if event.state in get_args(Verdict) and event.state != self.verdict:
            event = event.replace(verdict=event.state)
        return event
