"""The table of job kinds, by which a stored job is read back."""

from typing import Any

from pydantic import ConfigDict

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import Checkpointing, Job, ResultKind
from orchestrator.runs.jobs.command import CommandJob
from orchestrator.runs.jobs.inference import EvaluateJob, ExportJob, GenerateJob, ServeJob
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.jobs.train import TrainJob

JOB_KINDS: dict[str, type[Job]] = {
    "train": TrainJob,
    "command": CommandJob,
    "prepare": PrepareJob,
    "evaluate": EvaluateJob,
    "serve": ServeJob,
    "export": ExportJob,
    "generate": GenerateJob,
}


class UnknownJob(Job):
    """A job that a later version of orch stored. Its run can be shown and cancelled, but not resumed."""

    model_config = ConfigDict(extra="allow")

    activity = "working"
    checkpointing = Checkpointing.FOLDER
    result = ResultKind.FILES

    def describe(self) -> str:
        return f"a job of the kind {self.kind:.40}"


def read_job(stored: Any) -> Any:
    """Turns a job's stored JSON into an instance of its kind. Anything else is left for pydantic to judge."""
    if not isinstance(stored, dict):
        return stored
    return JOB_KINDS.get(str(stored.get("kind")), UnknownJob).model_validate(stored)


def job_of(recipe: Recipe) -> Job:
    """Returns the job that a user's recipe describes."""
    return CommandJob() if recipe.command else TrainJob()
