"""The records by which the user's computer, the supervisor and the worker communicate through the store."""

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.runs.records.codec import (
    DamagedRecord,
    Record,
    Value,
    or_fallback,
    read,
    read_if_intact,
    read_optional,
    stored_as,
)
from orchestrator.runs.records.cooldown import Cooldown, TimeLimit
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Candidate, ExecutionConfig
from orchestrator.storage.base import Store


class AttemptSpec(Record):
    """All that a worker needs to know beyond the RunSpec."""

    id: str
    machine: str
    candidate: Annotated[Candidate, stored_as("option")]  # The worker uses this candidate's execution config.
    ranks: int  # This is the number of processes on each node.
    heartbeat_s: float
    kill_after_steps: tuple[int, ...] = ()  # A fire drill kills the job after each of these steps.
    run_uid: Annotated[str | None, stored_as("life")] = None  # The first release stored none.
    # This copy lets the supervisor find the machine if the journal's events about it are lost.
    machine_record: Annotated[Machine | None, stored_as("booked")] = None
    standby: bool = False  # The worker prepares, and then waits for the previous attempt to end.
    # A job at a cluster has gone on to this attempt by itself, and began with the attempt of this id.
    first_id: str | None = None


# A standby that has been ready for this long without a promotion gives up, since its supervisor must be gone.
STANDBY_TIMEOUT_S = 1200.0


StopReason = Literal["cancel", "budget", "move", "notice", "superseded"]


class WorkerControl(Record):
    """The supervisor's instructions to a worker, which reads them at every second heartbeat."""

    # The machine's allowance ends at this time if it transfers nothing. The worker brings the time forward by what its
    # transfers cost, and saves and stops ahead of it. The watchdog deletes the machine when the time comes.
    expires_at: float | None = None
    # This counts the cuts of the allowance so far. A record with a lower count than the worker has already seen comes
    # from a replaced supervisor, so the worker ignores its `expires_at`.
    cuts: int = 0
    stop: Annotated[StopReason | None, or_fallback("cancel")] = None  # If this is set, the worker saves and then stops.
    stall_minutes: float | None = None  # This replaces the stall limit with which the worker started.
    save_every_s: float | None = None  # The worker saves at least this often, whatever the recipe says.
    limits: tuple[TimeLimit, ...] = ()  # Under `train.steps: auto`, the job chooses its length to keep to these.
    queued_at: float | None = None  # The allowance has stood still since this time, and goes on with the allocation.

    def allocated_at(self, at: float) -> "WorkerControl":
        """Returns the record as it holds for an allocation that began at this time."""
        waited_s = max(0.0, at - (self.queued_at or at))
        return self.replace(expires_at=self.expires_at and self.expires_at + waited_s, queued_at=None)


class Cancel(Record):
    """A request to stop a run, which anyone with access to the store can write."""

    save: bool = True
    keep_machine: bool = False
    by: str | None = None


Phase = Literal["starting", "downloading", "scoring", "restoring", "training", "saving", "exporting", "evaluating"]

OutcomeKind = Literal[
    "succeeded",
    "stopped",  # The job stopped cleanly, for the outcome's `stop_reason`.
    "killed",  # A training process was killed, or lost a peer. Another attempt is worthwhile.
    "crashed",  # A process died of its own fault, such as SIGSEGV. A few more attempts are worthwhile.
    "hung",
    "out_of_memory",
    "bad_host",
    "store_failed",  # Saves failed for longer than the recipe allows.
    "error",  # This covers a user's error, a non-finite loss, having no usable checkpoint, and the causes below.
]


# A cause refines the kind of a failure, where the remedy depends on the difference.
Cause = Literal[
    "ram",  # The host's RAM ran out, and not a GPU's memory.
    "disk",  # The disk was full.
    "link",  # The link between the GPUs is much slower than planned.
    "machine",  # The error is not recognised, and comes from the GPU stack or the network.
    "unknown",  # The error is not recognised at all.
]


class Outcome(Value):
    """How a worker's job ended."""

    kind: Annotated[OutcomeKind, or_fallback("error")]
    cause: Annotated[Cause | None, or_fallback(None)] = None
    stop_reason: Annotated[StopReason | None, or_fallback(None)] = None
    message: str = ""  # This gives the reason, and the end of the traceback if there is one.


WARM_UP_STEPS = 3  # The first steps compile kernels and grow the allocator, so no measured speed includes them.
STEPS_TO_MEASURE = 10  # An attempt's measured speed is trusted after this many steps.


class Heartbeat(Record):
    """A worker's whole state, overwritten every few seconds. The last one carries the outcome."""

    # This rises with each heartbeat. Liveness is judged by its change, never by comparing clocks.
    count: Annotated[int, stored_as("beat")]
    at: float
    started_at: float
    phase: Annotated[Phase, or_fallback("training")] = "starting"
    activity: int = 0  # This changes with any progress: a step, a new phase, or bytes of a download.
    # The attempt began at this step, which is known once it has restored its checkpoint.
    from_step: int | None = None
    step: int = 0
    total_steps: int | None = None  # A `command` may report this. Under `train.steps: auto` it is a forecast.
    cooldown: Cooldown | None = None  # Only a job with the schedule `wsd` reports one.
    # After `train.early_stop` has ended the job, this is the best step, whose model is the result.
    result_step: int | None = None
    training_since: float | None = None  # At this time the set-up ended and the first step began.
    stages: dict[str, float] = {}  # This maps each stage of the start to the seconds that it took.
    stepped_at: float | None = None
    loss: float | None = None
    # These describe the latest step's sampled answers: their mean reward and length, and the share that was cut off.
    reward: float | None = None
    answer_tokens: float | None = None
    cut_off_share: float | None = None
    eval_loss: float | None = None
    eval_loss_before: float | None = None  # This is the evaluation loss of the starting weights.
    step_s: float | None = None  # This is the time of recent steps, without the warm-up.
    tokens_per_second: float | None = None
    tokens: int = 0  # This counts only the tokens of this attempt.
    peak_gib_per_gpu: float | None = None
    # The worker has filled in what the plan left open.
    execution: Annotated[ExecutionConfig | None, stored_as("shape")] = None
    # This is the latest committed checkpoint, which may be the one that was restored.
    checkpoint_step: int | None = None
    checkpoint_bytes: int = 0
    # The script's saves carry no step number, so they are only counted, and a later save need not be further along.
    saves_lack_steps: Annotated[bool, stored_as("counts_saves")] = False
    save_s: float | None = None
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    notice_at: float | None = None  # The provider will take the machine at about this time.
    # The provider gave its first warning or notice of a preemption at this time.
    at_risk_since: float | None = None
    cuts: int = 0  # This is the `cuts` of the control record that the watchdog has, and so confirms a cut.
    standby: bool = False  # The worker is a standby that has not been promoted.
    ready_at: float | None = None  # At this time a standby had finished all that it can do before its promotion.
    # The job has failed, and the worker keeps its folder and its environment until this time.
    stays_until: float | None = None
    warnings: tuple[str, ...] = ()  # These are the latest few warnings. The supervisor shows each of them once.
    outcome: Outcome | None = None

    @property
    def has_succeeded(self) -> bool:
        return self.outcome is not None and self.outcome.kind == "succeeded"

    @property
    def set_up_began_at(self) -> float:
        """The time at which the machine began to set the job up, which at a cluster is the allocation's start."""
        return self.started_at - self.stages.get("installing", 0.0)

    def shifted(self, ahead_s: float) -> "Heartbeat":
        """Returns a copy with `ahead_s` added to its times, which converts them to another clock.

        The times in a stored heartbeat are on the store's clock.
        """
        times = ["at", "started_at", "training_since", "stepped_at"]
        times += ["notice_at", "at_risk_since", "ready_at", "stays_until"]
        return self.replace(**{name: at + ahead_s for name in times if (at := getattr(self, name)) is not None})

    def transfer_usd(self, candidate: Candidate) -> float:
        return candidate.transfer_usd(self.uploaded_bytes / 1e9, self.downloaded_bytes / 1e9)


def find_cancel(store: Store, run: str) -> Cancel | None:
    """Returns the request to cancel a run, if there is one. For a sweep, pass its folder as `run`."""
    try:
        return read_optional(store, RunKeys(run).cancel, Cancel)
    except DamagedRecord:  # A request that cannot be read still cancels.
        return Cancel()


def find_attempt_spec(store: Store, keys: AttemptKeys) -> AttemptSpec:
    """Returns an attempt's spec, or its standby spec until it is promoted. Raises Missing or DamagedRecord."""
    standby = read_if_intact(store, keys.standby, AttemptSpec)
    return (
        (read_if_intact(store, keys.spec, AttemptSpec) or standby) if standby else read(store, keys.spec, AttemptSpec)
    )


def find_heartbeat(store: Store, run: str, attempt: str) -> Heartbeat | None:
    return read_if_intact(store, RunKeys(run).attempt(attempt).heartbeat, Heartbeat)


class Renewal(Record):
    """An attempt's newest bucket keys. Only its machine can decrypt them."""

    public_key: str
    encrypted: str
    renew_at: float
    # The keys may also write the prepared data that has this fingerprint.
    fingerprint: str | None = None


class WantedData(Record):
    """A prepare job's request for the right to store its result, whose fingerprint it learns only at its end."""

    fingerprint: str = Field(pattern=r"^\w{16,128}$")


def renewals_prefix(run: str) -> str:
    return f"{RunKeys(run).root}keys/"


def renewal_key(run: str, attempt: str) -> str:
    return f"{renewals_prefix(run)}{attempt}.json"


def wanted_data_key(run: str) -> str:
    return f"{RunKeys(run).root}wanted.json"
