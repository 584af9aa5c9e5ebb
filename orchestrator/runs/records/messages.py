"""What the laptop, the supervisor and the worker tell each other through the store."""

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.runs.records.codec import (
    DamagedRecord,
    Record,
    Value,
    or_else,
    read,
    read_if_whole,
    read_optional,
    stored_as,
)
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Candidate, ExecutionConfig
from orchestrator.storage.base import Store


class AttemptSpec(Record):
    """All that a worker needs to know beyond the RunSpec."""

    id: str
    machine: str
    candidate: Annotated[Candidate, stored_as("option")]  # Its shape is the one to use.
    ranks: int  # Processes per node.
    heartbeat_s: float
    kill_after_steps: tuple[int, ...] = ()  # The fire drill.
    run_uid: Annotated[str | None, stored_as("life")] = None  # Its run's. The first release named none.
    machine_record: Annotated[Machine | None, stored_as("booked")] = (
        None  # Its machine, for when the events that hold it are lost.
    )
    standby: bool = False  # Its machine is a spare: it prepares, and waits for the attempt before it to end.


STANDBY_TIMEOUT_S = 1200.0  # Once it is ready. Then it gives up, since its supervisor must be gone.


StopReason = Literal["cancel", "budget", "move", "notice", "superseded"]


class WorkerControl(Record):
    """The supervisor's word to a worker, which reads it at every other heartbeat."""

    # When the machine's allowance ends, if it transfers nothing. The worker brings it forward by what its
    # transfers cost, saves and stops ahead of it, and the watchdog deletes the machine at it.
    expires_at: float | None = None
    cuts: int = 0  # Of the allowance so far. An end that comes with fewer is a replaced supervisor's, and void.
    stop: Annotated[StopReason | None, or_else("cancel")] = None  # Save, then stop.
    stall_minutes: float | None = None  # In place of the limit that it started with.
    save_every_s: float | None = None  # Save at least this often, whatever the recipe says.


class Cancel(Record):
    """Anyone's request to stop a run."""

    save: bool = True
    keep_machine: bool = False
    by: str | None = None


Phase = Literal["starting", "downloading", "scoring", "restoring", "training", "saving", "exporting", "evaluating"]

OutcomeKind = Literal[
    "succeeded",
    "stopped",  # Cleanly, for `stop_reason`.
    "killed",  # A training process was killed, or lost a peer. Worth another attempt.
    "crashed",  # By a fault of its own, such as SIGSEGV. Worth a few more attempts.
    "hung",
    "out_of_memory",
    "bad_host",
    "store_failed",  # Saves failed for longer than the recipe allows.
    "error",  # The user's, or a non-finite loss, or no usable checkpoint. Or see its cause.
]


# What a failure's remedy depends on, beyond its kind.
Cause = Literal[
    "ram",  # That, and not a GPU's memory, ran out.
    "disk",
    "link",  # Between the GPUs: it is much slower than planned.
    "machine",  # The error is not recognised, and comes from the GPU stack or the network.
    "unknown",  # The error is not recognised at all.
]


class Outcome(Value):
    kind: Annotated[OutcomeKind, or_else("error")]
    cause: Annotated[Cause | None, or_else(None)] = None
    stop_reason: Annotated[StopReason | None, or_else(None)] = None
    message: str = ""  # The cause, and the end of the traceback if there is one.


WARM_UP_STEPS = 3  # They compile kernels and grow the allocator, so no speed counts them.
STEPS_TO_MEASURE = 10  # After so many in one attempt, its speed is trusted.


class Heartbeat(Record):
    """A worker's whole state, overwritten every few seconds. The last one carries the outcome."""

    count: Annotated[int, stored_as("beat")]  # Counts up. Liveness is judged by its change, never by comparing clocks.
    at: float
    started_at: float
    phase: Annotated[Phase, or_else("training")] = "starting"
    activity: int = 0  # Changes with any sign of progress: a step, a phase, bytes of a download.
    from_step: int | None = None  # Known once restored.
    step: int = 0
    total_steps: int | None = None  # As a `command` reports it.
    result_step: int | None = None  # Under `train.early_stop`, once it has ended: the best step, which it delivers.
    training_since: float | None = None  # When set-up ended and the first step began.
    stages: dict[str, float] = {}  # The seconds that each stage of its start took.
    stepped_at: float | None = None
    loss: float | None = None
    eval_loss: float | None = None
    eval_loss_before: float | None = None  # Of the starting weights.
    step_s: float | None = None  # Recent, without warm-up.
    tokens_per_second: float | None = None
    tokens: int = 0  # In this attempt.
    peak_gib_per_gpu: float | None = None
    execution: Annotated[ExecutionConfig | None, stored_as("shape")] = None  # As the worker resolved it.
    checkpoint_step: int | None = None  # The latest that is committed, restored ones included.
    checkpoint_bytes: int = 0
    counts_saves: bool = False  # Nothing names the step of a save, so a later one need not be a further one.
    save_s: float | None = None
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    notice_at: float | None = None  # The provider will take the machine at about this time.
    at_risk_since: float | None = None  # The provider's first warning or notice.
    cuts: int = 0  # Those of the orders that its watchdog has.
    standby: bool = False  # It is a spare, whose turn has not come.
    ready_at: float | None = None  # As a spare, it had done all that it could ahead.
    stays_until: float | None = None  # It has failed, and keeps its folder and its environment until then.
    warnings: tuple[str, ...] = ()  # The last few, each to be shown once.
    outcome: Outcome | None = None

    def shifted(self, ahead_s: float) -> "Heartbeat":
        """With its times on a clock that is so far ahead. Stored ones are on the store's."""
        times = ["at", "started_at", "training_since", "stepped_at"]
        times += ["notice_at", "at_risk_since", "ready_at", "stays_until"]
        return self.replace(**{name: at + ahead_s for name in times if (at := getattr(self, name)) is not None})

    def transfer_usd(self, candidate: Candidate) -> float:
        return candidate.transfer_usd(self.uploaded_bytes / 1e9, self.downloaded_bytes / 1e9)


def find_cancel(store: Store, run: str) -> Cancel | None:
    """A sweep's is found by its folder."""
    try:
        return read_optional(store, RunKeys(run).cancel, Cancel)
    except DamagedRecord:  # That it is there says enough.
        return Cancel()


def find_attempt_spec(store: Store, keys: AttemptKeys) -> AttemptSpec:
    """A spare's, until its turn comes. Raises Missing or DamagedRecord."""
    standby = read_if_whole(store, keys.standby, AttemptSpec)
    return (read_if_whole(store, keys.spec, AttemptSpec) or standby) if standby else read(store, keys.spec, AttemptSpec)


def find_heartbeat(store: Store, run: str, attempt: str) -> Heartbeat | None:
    return read_if_whole(store, RunKeys(run).attempt(attempt).heartbeat, Heartbeat)


class Renewal(Record):
    """An attempt's newest bucket keys. Only its machine can decrypt them."""

    public_key: str
    encrypted: str
    renew_at: float
    fingerprint: str | None = None  # The keys may also write this prepared data.


class WantedData(Record):
    """A preparation learns the name of its result only at its end, and then asks for the right to store it."""

    fingerprint: str = Field(pattern=r"^\w{16,128}$")


def renewals_prefix(run: str) -> str:
    return f"{RunKeys(run).root}keys/"


def renewal_key(run: str, attempt: str) -> str:
    return f"{renewals_prefix(run)}{attempt}.json"


def wanted_data_key(run: str) -> str:
    return f"{RunKeys(run).root}wanted.json"
