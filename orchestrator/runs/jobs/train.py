"""A run of the built-in trainer."""

from dataclasses import replace

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import CHART_PACKAGES, RAW_DATA_PACKAGES, Checkpointing, Job, Packages, ResultKind
from orchestrator.runs.records.training_inputs import ModelSetup


class TrainJob(Job):
    kind: str = "train"

    activity = "training"
    checkpointing = Checkpointing.ON_REQUEST
    result = ResultKind.MODEL

    @property
    def runs_command(self) -> bool:
        return False

    def packages(self, recipe: Recipe, setup: ModelSetup, *, sharded: bool) -> Packages:
        usual = super().packages(recipe, setup, sharded=sharded)
        return replace(
            usual,
            gpu_extras=(*usual.gpu_extras, *(["fused"] if recipe.wants_fused_kernels else [])),
            omitted=CHART_PACKAGES | RAW_DATA_PACKAGES | (set() if sharded else {"deepspeed"}),
            needs_compiler=recipe.train.compile or setup.linear_attention,
        )
