"""A run's specification: the job as it was fixed at launch."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import Field, computed_field, model_validator

from orchestrator.recipe.former import with_former_defaults
from orchestrator.recipe.load import read_stored
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.codec import NewerFormat, Record, Value, or_else, stored_as
from orchestrator.runs.records.layout import DATA, UPLOADS
from orchestrator.runs.records.offers import Candidate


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


def run_uid_at(created_at: float) -> str:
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
    candidates: Annotated[tuple[Candidate, ...], stored_as("options")] = ()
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
    source_run: Annotated[str | None, stored_as("errand_of")] = (
        None  # The run whose result this one evaluates or serves.
    )
    source_uid: Annotated[str | None, stored_as("errand_life")] = None  # That run's life.
    source_step: Annotated[int | None, stored_as("errand_step")] = None  # The step of that result.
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
    def run_uid(self) -> str:
        return run_uid_at(self.created_at)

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
        return any(candidate.offer.capabilities.billed for candidate in self.candidates)

    @property
    def needs_this_computer(self) -> bool:
        """Only the user's computer can start some of its workers, so the supervisor stays there."""
        return any(candidate.offer.capabilities.owned for candidate in self.candidates)

    @property
    def runs_users_script(self) -> bool:
        """Whether the command is the user's. Evaluations, servers and data preparations run orch's own commands."""
        return bool(self.recipe.command) and not (self.source_run or self.preparation)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def local(self) -> bool:
        """All of its workers run on the user's computer."""
        return not any(candidate.offer.capabilities.remote for candidate in self.candidates)
