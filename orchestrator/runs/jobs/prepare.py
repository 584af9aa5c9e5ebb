"""A run that prepares data for other runs, as `orch data --remote` starts it."""

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import CHART_PACKAGES, Checkpointing, CpuWork, Job, Packages, ResultKind
from orchestrator.runs.records.training_inputs import ModelSetup


class PrepareJob(Job):
    """A job that prepares data. It reports each finished file as a step."""

    kind: str = "prepare"
    work: CpuWork

    activity = "preparing data"
    checkpointing = Checkpointing.OWN
    result = ResultKind.PREPARED_DATA
    module = "trainers.prepare"

    @property
    def cpu_work(self) -> CpuWork:
        return self.work

    def packages(self, recipe: Recipe, setup: ModelSetup, *, sharded: bool) -> Packages:
        return Packages(omitted=CHART_PACKAGES)

    def describe(self) -> str:
        return "prepares data"
