"""What the laptop, the supervisor and the worker tell each other through the store."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import Field, computed_field, model_validator

from orchestrator.recipe.former import with_former_defaults
from orchestrator.recipe.load import read_stored
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.codec import (
    DamagedRecord,
    NewerFormat,
    Record,
    Value,
    or_else,
    read,
    read_if_whole,
    read_optional,
)
from orchestrator.runs.records.layout import DATA, UPLOADS, AttemptKeys, RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.options import Option, Shape
from orchestrator.runs.store.base import Store


class Derived(Value):
    """A value that the recipe left unset."""

    key: str
    value: bool | int | float
    why: str


class DataInfo(Record):
    """Prepared data. Written last under `_data/<fingerprint>/`, where it commits the shards."""

    fingerprint: str
    rows: int  # Input rows.
    tokens: int
    trained_tokens: int
    skipped: int  # Rows with nothing to train.
    truncated: int
    sequences: int  # For training, after packing.
    eval_sequences: int
    seq_len: int
    stop_tokens: tuple[int, ...] = ()  # Those that the model is trained to hand the turn back with.
    added_tokens: tuple[int, ...] = ()  # Of the tokenizer's added ones: those in the data, and `data.add_tokens`.
    highest_token: int = 0
    examples: int = 0  # For training, before packing. A pair counts once.
    removed: int = 0  # Rows that are not trained, since they are evaluated or are copies of rows that are.
    sampled_share: float = 1.0  # Of the sources' rows, under `data.sample_rows`.
    derived: tuple[Derived, ...] = ()


class ModelSetup(Value):
    """What the laptop found out about the model, so that every attempt and every export builds the same one."""

    first_release: bool = False  # It trained a multimodal checkpoint's causal class, and did not set towers apart.
    vocabulary: int = 0  # Where it grows to hold the tokenizer. The new rows start afresh, and learn.
    rows: tuple[int, ...] = ()  # Other tokens whose rows learn, under any method.
    fresh_rows: tuple[int, ...] = ()  # Those of them that the base never trained, and that start afresh.
    quantises_experts: bool = False  # If the method has 4-bit weights at all.
    linear_attention: bool = False  # Machines install its kernels.
    # Runs from before version 0.3 have none of the following, and go on without.
    caps_attention: bool = False  # Its attention's scores are capped, as its config says.
    overflows_fp16: bool = False
    balances_experts: bool = False  # Its routers learn a load-balancing loss too.
    closing_token: int | None = None  # It is trained after a stop token that an adapter's base does not know.
    new_stops: tuple[int, ...] = ()  # Those stop tokens.


USUAL_SETUP = ModelSetup()


class Preparation(Value):
    """The estimated work of a run that prepares data, from which its machines are chosen."""

    tokens: int
    core_s: float
    download_bytes: int
    stored_bytes: int  # Those of them that come from a bucket.


class HoldsRecipe(Record):
    """Its `name` is its recipe's."""

    recipe: Recipe
    unknown_settings: tuple[str, ...] = Field(default=(), exclude=True)  # A later orch's, which `recipe` lacks.

    @model_validator(mode="before")
    @classmethod
    def _read_recipe(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("recipe"), dict)):
            return fields
        recipe, unknown = read_stored(fields["recipe"])
        return fields | {"recipe": recipe, "unknown_settings": unknown}

    @property
    def name(self) -> str:
        return self.recipe.name

    def check_known(self) -> None:
        """Call before training, converting or rewriting it. Showing it and stopping it need not."""
        if self.unknown_settings:
            raise NewerFormat(
                f"{self.name} has settings that this orch does not know: {', '.join(self.unknown_settings):.300}. "
                "It can be shown and cancelled here. For more, upgrade orch."
            )


def life_at(created_at: float) -> str:
    """What tells a run from others of the same name. Every release stores the moment, and none changes it."""
    return f"{round(created_at * 1e6):x}"


class RunSpec(HoldsRecipe):
    """The job, as fixed at launch. Only `resume` rewrites it. Its recipe's revisions are pinned."""

    created_at: float
    orch_version: str
    launched_by: str | None = None
    total_steps: int | None = None  # Unknown for a `command`.
    data: DataInfo | None = None
    derived: tuple[Derived, ...] | None = None  # Its recipe holds their values. None until version 0.3.
    setup: ModelSetup = ModelSetup(first_release=True)
    preparation: Preparation | None = None  # Of a run that prepares data for others.
    uploads: dict[str, str] = {}  # "model", "adapter", "eval", "workdir" -> the folder's prefix in the store.
    model_digest: str | None = None  # Of a model folder that a local run reads in place.
    options: tuple[Option, ...] = ()
    optimize: Annotated[Literal["cost", "time"], or_else("cost")] = "cost"
    budget_usd: float | None = None  # None only where nothing costs money.
    deadline_at: float | None = None
    storage_usd_per_gb_month: float = 0.0
    requests_usd_per_hour: float = 0.0  # What the store charges for heartbeats and orders while a worker runs.
    threads: int | None = None  # CPU threads over all ranks; sums depend on it.
    smoke: bool = False  # Train a shrunken model of the same architecture.
    preempt_at: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    drill_since: float = 0.0  # `preempt_at` and `ranks` apply to the attempts after this.
    max_faults: int | None = None  # Paid attempts in a row that may fail, where fewer than usual should.
    keep_failed_s: float = 0.0  # For which a worker that has failed stays, so that someone can look.
    group: str | None = None  # The sweep or bench that this run belongs to.
    times_steps: bool = False  # A bench's trial, which leaves out all work ahead of its first step that it can.
    errand_of: str | None = None  # The run whose result this one evaluates or serves.
    errand_life: str | None = None  # That run's life.
    errand_step: int | None = None  # The step of that result.
    stored_at: str | None = None  # The store's address, as the recipe's places in the store spell it.
    lost: bool = Field(default=False, exclude=True)  # It only stands in for one that cannot be read.

    @model_validator(mode="before")
    @classmethod
    def _keep_former_defaults(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("recipe"), dict) and fields.get("derived") is None):
            return fields
        fields = cls._read_recipe(fields)  # type: ignore[operator]
        return fields | {"recipe": with_former_defaults(fields["recipe"])}

    @property
    def life(self) -> str:
        return life_at(self.created_at)

    @property
    def digest(self) -> str:
        """Changes whenever `resume` changes anything."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @property
    def shared_folders(self) -> set[str]:
        """Also an earlier run's, in which its base or its tokenizer lies."""
        places = f"{self.recipe.model}/ {self.recipe.tokenizer}/ {self.recipe.start.adapter}/"
        inherited = re.findall(f"/((?:{DATA}|{UPLOADS})\\w+/)", places)
        return {*self.uploads.values(), *inherited, *([f"{DATA}{self.data.fingerprint}/"] if self.data else [])}

    @property
    def billed(self) -> bool:
        return any(option.offer.traits.billed for option in self.options)

    @property
    def needs_this_computer(self) -> bool:
        """Only the user's computer can start some of its workers, so the supervisor stays there."""
        return any(option.offer.traits.owned for option in self.options)

    @property
    def runs_users_script(self) -> bool:
        """Whether the command is the user's. Evaluations, servers and data preparations run orch's own commands."""
        return bool(self.recipe.command) and not (self.errand_of or self.preparation)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def local(self) -> bool:
        """All of its workers run on the user's computer."""
        return not any(option.offer.traits.remote for option in self.options)


class AttemptSpec(Record):
    """All that a worker needs to know beyond the RunSpec."""

    id: str
    machine: str
    option: Option  # Its shape is the one to use.
    ranks: int  # Processes per node.
    heartbeat_s: float
    kill_after_steps: tuple[int, ...] = ()  # The fire drill.
    life: str | None = None  # Its run's. The first release named none.
    booked: Machine | None = None  # Its machine, for when the events that hold it are lost.
    standby: bool = False  # Its machine is a spare: it prepares, and waits for the attempt before it to end.


SPARE_WAITS_S = 1200.0  # Once it is ready. Then it gives up, since its supervisor must be gone.


StopReason = Literal["cancel", "budget", "move", "notice", "superseded"]


class Orders(Record):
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

    beat: int  # Counts up. Liveness is judged by its change, never by comparing clocks.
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
    shape: Shape | None = None  # As the worker resolved it.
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
        return self.but(**{name: at + ahead_s for name in times if (at := getattr(self, name)) is not None})

    def transfer_usd(self, option: Option) -> float:
        return option.transfer_usd(self.uploaded_bytes / 1e9, self.downloaded_bytes / 1e9)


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
