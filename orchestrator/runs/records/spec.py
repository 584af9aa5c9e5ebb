"""A run's specification: the job as it was fixed at launch."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, computed_field, model_validator

from orchestrator.recipe.load import read_stored
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import Job
from orchestrator.runs.jobs.kinds import UnknownJob, job_of, read_job
from orchestrator.runs.records import migrations
from orchestrator.runs.records.codec import NewerFormat, Record, or_fallback, stored_as
from orchestrator.runs.records.layout import DATA, UPLOADS
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, DataInfo, DerivedSetting, ModelSetup

TEACHER = "teacher-"  # This prefixes the kinds of the teacher's uploads.


class RecipeRecord(Record):
    """A record that holds a recipe, and that can still be read if a later version of orch added settings to it."""

    recipe: Recipe
    # These settings come from a later version of orch, and are left out of `recipe`.
    unknown_settings: tuple[str, ...] = Field(default=(), exclude=True)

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
        """Raises NewerFormat if the record holds anything that this version does not know.

        Call it before training, converting or rewriting the run. Showing and stopping the run work without it.
        """
        if self.unknown_settings:
            raise NewerFormat(
                f"{self.name} has settings that this orch does not know: {', '.join(self.unknown_settings):.300}. "
                "It can be shown and cancelled here. For more, upgrade orch."
            )


def run_uid_at(created_at: float) -> str:
    """Returns the run UID, which tells a run from others of the same name.

    It is derived from the creation time, which every release stores and none changes.
    """
    return f"{round(created_at * 1e6):x}"


class RunSpec(RecipeRecord):
    """The job, as fixed at launch. Only `resume` rewrites it. Its recipe's revisions are pinned."""

    job: Annotated[SerializeAsAny[Job], BeforeValidator(read_job)] = Field(
        default_factory=lambda spec: job_of(spec["recipe"])
    )
    created_at: float
    orch_version: str
    launched_by: str | None = None
    # Only the built-in trainer's steps are known ahead. The candidates' hours are for this many. Under
    # `train.steps: auto` they are the most that the run may take, and it is expected to take `planned_steps`.
    total_steps: int | None = None
    planned_steps: int | None = None
    extensions: int = 0  # This counts the resumes that gave up a cooldown, in order to train for longer.
    data: DataInfo | None = None
    derived: tuple[DerivedSetting, ...] | None = None  # The recipe holds these values too. See migrations.py for None.
    setup: ModelSetup = DEFAULT_SETUP
    uploads: dict[str, str] = {}  # This maps kinds such as "model", "eval" and "workdir" to prefixes in the store.
    model_digest: str | None = None  # This is set for a model folder that a local run reads in place.
    candidates: Annotated[tuple[Candidate, ...], stored_as("options")] = ()
    optimize: Annotated[Literal["cost", "time"], or_fallback("cost")] = "cost"
    budget_usd: float | None = None  # This is None only where nothing costs money.
    deadline_at: float | None = None
    storage_usd_per_gb_month: float = 0.0
    requests_usd_per_hour: float = 0.0  # The store charges this for a worker's heartbeats and polling.
    threads: int | None = None  # The CPU threads of all ranks are fixed, since the order of sums depends on them.
    smoke: bool = False  # A shrunken model of the same architecture is trained.
    preempt_at: tuple[int, ...] = ()  # A fire drill kills the job after each of these steps.
    ranks: tuple[int, ...] = ()  # A fire drill gives successive attempts these numbers of processes.
    drill_since: float = 0.0  # `preempt_at` and `ranks` apply to the attempts after this time.
    max_faults: int | None = None  # This lowers the usual limit on paid attempts that may fail in a row.
    keep_failed_s: float = 0.0  # A worker that has failed stays this long, so that someone can look at it.
    group: str | None = None  # This names the sweep or bench that the run belongs to.
    # A bench's trial only times steps, and so skips all the work before its first step that it can.
    is_bench_trial: Annotated[bool, stored_as("times_steps")] = False
    stored_at: str | None = None  # The store had this address when the recipe's paths into it were written.
    lost: bool = Field(default=False, exclude=True)  # This spec only stands in for one that cannot be read.

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        is_stored = isinstance(fields, dict) and isinstance(fields.get("recipe"), dict)
        return migrations.migrate_spec(cls._read_recipe(fields)) if is_stored else fields  # type: ignore[operator]

    def check_known(self) -> None:
        super().check_known()
        if isinstance(self.job, UnknownJob):
            raise NewerFormat(
                f"{self.name} is {self.job.describe()}, which this orch does not know. "
                "It can be shown and cancelled here. For more, upgrade orch."
            )

    @property
    def run_uid(self) -> str:
        return run_uid_at(self.created_at)

    @property
    def digest(self) -> str:
        """A hash of the spec, which changes whenever `resume` changes anything."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @property
    def teacher(self) -> "RunSpec | None":
        """The spec as if the run started from its teacher, by which the teacher is found as a base is."""
        if not (recipe := self.recipe.teacher):
            return None
        uploads = {kind.removeprefix(TEACHER): prefix for kind, prefix in self.uploads.items() if TEACHER in kind}
        return self.replace(recipe=recipe, uploads=uploads, model_digest=None, setup=DEFAULT_SETUP)

    @property
    def shared_folders(self) -> set[str]:
        """The folders of prepared data and uploads that the run uses.

        They include those of an earlier run in which its base model, adapter or tokenizer lies.
        """
        places = f"{self.recipe.model}/ {self.recipe.tokenizer}/ {self.recipe.start.adapter}/"
        places += f" {self.recipe.distill.teacher}/ {self.recipe.distill.adapter}/"
        inherited = re.findall(f"/((?:{DATA}|{UPLOADS})\\w+/)", places)
        return {*self.uploads.values(), *inherited, *([f"{DATA}{self.data.fingerprint}/"] if self.data else [])}

    @property
    def billed(self) -> bool:
        return any(candidate.offer.capabilities.billed for candidate in self.candidates)

    @property
    def needs_this_computer(self) -> bool:
        """Whether only the user's computer can start some of its workers, so that the supervisor must stay there."""
        return any(candidate.offer.capabilities.owned for candidate in self.candidates)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def local(self) -> bool:
        """Whether all of its workers run on the user's computer."""
        return not any(candidate.offer.capabilities.remote for candidate in self.candidates)
