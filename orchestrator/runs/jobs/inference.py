"""Runs that put another run's model to work, as `orch eval` and `orch serve` start them."""

from dataclasses import replace

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import Checkpointing, Job, Packages, ResultKind, SourceResult
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.training_inputs import ModelSetup


class InferenceJob(Job):
    """A job that loads another run's model, and trains nothing."""

    model: SourceResult

    checkpointing = Checkpointing.NONE
    result = ResultKind.NOTHING
    counts_steps = False

    @property
    def source(self) -> SourceResult:
        return self.model

    @property
    def _model_name(self) -> str:
        return self.model.run if self.model.step is None else f"{self.model.run} at step {self.model.step:,}"


class EvaluateJob(InferenceJob):
    """A job that evaluates another run's model, and stores the answers in that run's folder."""

    kind: str = "evaluate"
    runs_benchmarks: bool = False

    activity = "evaluating"
    module = "trainers.evaluate"

    def packages(self, recipe: Recipe, setup: ModelSetup, *, sharded: bool) -> Packages:
        usual = super().packages(recipe, setup, sharded=sharded)
        return replace(usual, gpu_extras=("lm-eval",)) if self.runs_benchmarks else usual

    def writable_folders(self) -> list[str]:
        return [RunKeys(self.model.run).evaluations]

    def describe(self) -> str:
        return f"evaluates {self._model_name}"


class ServeJob(InferenceJob):
    kind: str = "serve"

    activity = "serving"
    module = "trainers.serve"

    def describe(self) -> str:
        return f"serves {self._model_name}"
