"""`orch eval`: finds a run's stored evaluation, or plans the run that generates it."""

import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.data.prepared.reader import PackedData
from orchestrator.evaluation.prompts import build_request, without_trained, write_request
from orchestrator.evaluation.records import (
    REQUEST_FILE,
    Answers,
    EvalRequest,
    Evaluation,
    evaluation_key,
    held_out_loss,
    latest_evaluation,
)
from orchestrator.evaluation.rewards import Rewards
from orchestrator.evaluation.scoring import ScoredEvaluation
from orchestrator.launch.inference import InferenceRequest, plan_inference, source_of, tokenizer_of
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.launch.rewards import has_reward_files
from orchestrator.lineage.results import find_result
from orchestrator.messages.errors import InputError
from orchestrator.planning.estimates.inference import evaluation_hours
from orchestrator.recipe.load import eval_defaults, override
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.inference import EvaluateJob
from orchestrator.runs.records import codec
from orchestrator.runs.status import read_status
from orchestrator.storage.base import Store

# Training data up to this size is downloaded and searched for the evaluation's prompts.
_MAX_TOKENS_SEARCHED = 50_000_000


class RunEvaluation:
    """The evaluation that a user asks for, of one step of a run.

    `sets` are `--set` values for the run's `eval` section. If they change nothing but the metric, the latest stored
    evaluation is used, and only scored again.
    """

    def __init__(self, store: Store, run: str, step: int | None, sets: Sequence[str]) -> None:
        self.store, self.run, self.result = store, run, find_result(store, run, step)
        metric_sets = [setting for setting in sets if setting.startswith("eval.metric=")]
        # The path is a placeholder, since a recipe accepts no metric without prompts.
        checked_sets = [*metric_sets, "eval.path=-"]
        self._metric = override(self.result.spec.recipe, checked_sets).eval.metric if metric_sets else None
        self._has_new_settings = len(sets) > len(metric_sets)
        self.order = self._prompts_and_settings(sets if self._has_new_settings else ())

    def find_stored(self) -> Evaluation | None:
        """Returns the stored evaluation that answers the request, with the requested metric, or None."""
        store, run, step = self.store, self.run, self.result.step
        if self._has_new_settings and self.order:
            evaluation, metric = (
                codec.read_if_intact(store, evaluation_key(run, step, self.order), Evaluation),
                self.order.metric,
            )
            # An evaluation made in 4 bits does not count, so that an explicit request gets one in 16 bits.
            return (
                evaluation.replace(order=evaluation.order.replace(metric=metric))
                if evaluation and not evaluation.in_4_bits
                else None
            )
        evaluation = latest_evaluation(store, run, step)
        return evaluation and evaluation.replace(
            order=evaluation.order.replace(metric=self._metric or evaluation.order.metric)
        )

    def plan(self, options: LaunchOptions, sets: Sequence[str] = ()) -> LaunchPlan:
        """Plans the run that generates the answers. These `sets` change that run's recipe, such as its GPUs."""
        assert self.order
        uploads = self.result.spec.uploads
        request = InferenceRequest(
            EvaluateJob(model=source_of(self.result), runs_benchmarks=bool(self.order.tasks)),
            evaluation_hours(self.result.spec, self.order),
            {"order": REQUEST_FILE},
            needs_base=not self.result.spec.recipe.training.from_scratch,
            folders={"workdir": write_request(self.order, lambda name: self.store.get(uploads["eval"] + name))},
        )
        return plan_inference(self.store, self.result, request, options, sets)

    def held_out(self) -> tuple[float | None, float | None]:
        """Returns the held-out loss that training measured, before the first step and at this step."""
        return read_status(self.store, self.run).eval_loss_before, held_out_loss(self.store, self.run, self.result.step)

    def rewards(self, evaluation: Evaluation | None) -> tuple[float | None, float | None]:
        """Returns the mean reward of the base's and the result's answers, if the run's functions are here.

        The uploaded copies are not used, since whoever can write to the store could then run code here.
        """
        recipe, prompts = self.result.spec.recipe, evaluation.order.prompts if evaluation else ()
        if not (evaluation and prompts and prompts[0].columns and has_reward_files(recipe)):
            return None, None
        with closing(Rewards(recipe, evaluation.order.thought_marks)) as rewards:

            def mean(answers: Answers) -> float:
                numbered = enumerate(zip(prompts, answers.texts, strict=True))
                return fmean(
                    rewards.total(rewards.score(*pair, cut_off=at in answers.cut_off_at)) for at, pair in numbered
                )

            return mean(evaluation.base) if evaluation.base else None, mean(evaluation.tuned)

    def to_json(self, evaluation: Evaluation | None, rewards: Sequence[float | None]) -> dict[str, Any]:
        scored, sides = evaluation and ScoredEvaluation(evaluation), {}
        for side, held_out, reward in zip(("base", "tuned"), self.held_out(), rewards, strict=True):
            figures = (
                scored.side_json(getattr(evaluation, side))
                if scored
                else {"loss": None, "score": None, "score_range": None, "cut_off": None, "tasks": {}}
            )
            sides[side] = figures | {
                "loss": held_out if figures["loss"] is None else figures["loss"],
                "held_out_loss": held_out,
                "reward": reward,
            }
        return {
            "run": self.run,
            "step": self.result.step,
            "metric": evaluation.order.metric if evaluation else None,
            **sides,
            "samples": scored.samples_json() if scored else [],
        }

    def _prompts_and_settings(self, sets: Sequence[str]) -> EvalRequest | None:
        """Returns the prompts and settings to evaluate: those stored at the launch, unless `sets` change them."""
        spec, stored = self.result.spec, None
        if "eval" in spec.uploads:  # The prompts' file may not be on this computer.
            stored = codec.read(self.store, spec.uploads["eval"] + REQUEST_FILE, EvalRequest)
        if not sets:
            return stored
        if not (
            spec.recipe.wants_evaluation or any(setting.startswith(("eval.path", "eval.tasks")) for setting in sets)
        ):
            raise InputError(f"{self.run} has no prompts to evaluate. Give a file of them with --path.")
        settings = override(
            spec.recipe, [*([] if spec.recipe.wants_evaluation else _as_trained(spec.recipe)), *sets]
        ).eval_as_read
        is_same = settings.model_copy(update={"metric": spec.recipe.eval.metric}) == spec.recipe.eval_as_read
        names_file = any(setting.startswith("eval.path=") for setting in sets) and Path(settings.path or "").exists()
        if stored and is_same and not names_file:  # A file that is named again may have been edited.
            return stored.replace(metric=settings.metric)
        assert spec.data
        objective = spec.recipe.training.objective
        with TemporaryDirectory() as scratch:
            data = PackedData(self.store, spec.data, Path(scratch))
            order = build_request(settings, tokenizer_of(self.store, self.result, data.tokenizer_files()), objective)
            can_search = order.prompts and spec.data.tokens <= _MAX_TOKENS_SEARCHED
            trained = data.training_sequences() if can_search else ()
            return without_trained(order, trained, with_answers=not objective.samples_answers)


def _as_trained(recipe: Recipe) -> list[str]:
    """Returns the `--set` values by which a run that sampled its answers is evaluated as it was trained."""
    return [f"eval.{key}={json.dumps(value)}" for key, value in eval_defaults(recipe).items()]
