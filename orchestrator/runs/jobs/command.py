"""A run of the user's own script."""

from orchestrator.runs.jobs.base import Checkpointing, Job, ResultKind


class CommandJob(Job):
    kind: str = "command"

    activity = "training"
    checkpointing = Checkpointing.FOLDER
    result = ResultKind.FILES
