"""Runs that put another run's model to work, as `orch eval`, `serve`, `generate` and `export` start them."""

from dataclasses import replace

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import CHART_PACKAGES, Checkpointing, CpuWork, Job, Packages, ResultKind, SourceResult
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
    needs_cuda_13 = True

    def describe(self) -> str:
        return f"serves {self._model_name}"


class ExportJob(InferenceJob):
    """A job that converts another run's model on a machine without GPUs, and leaves the export as its output."""

    kind: str = "export"
    format_name: str
    work: CpuWork

    activity = "exporting"
    result = ResultKind.FILES
    module = "trainers.export"

    @property
    def cpu_work(self) -> CpuWork:
        return self.work

    def packages(self, recipe: Recipe, setup: ModelSetup, *, sharded: bool) -> Packages:
        is_gguf = self.format_name.startswith("gguf")
        return Packages(("train", *["gguf"] * is_gguf), omitted=CHART_PACKAGES, needs_compiler=is_gguf)

    def describe(self) -> str:
        return f"exports {self._model_name}"


class GenerateJob(Job):
    """A job that answers uploaded prompts, and stores the answers as it goes. It reports each row as a step."""

    kind: str = "generate"
    model: SourceResult | None = None  # Without one, the recipe's `model` answers.

    activity = "generating"
    checkpointing = Checkpointing.OWN
    result = ResultKind.NOTHING
    needs_cuda_13 = True
    module = "trainers.generate"

    @property
    def source(self) -> SourceResult | None:
        return self.model

    def describe(self) -> str:
        return f"answers rows with {self.model.run if self.model else 'a base model'}"
