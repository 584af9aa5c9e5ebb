"""`orch eval`: find a run's evaluation, or draft the run that makes it."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.data.reader import PackedData
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.evaluation.prompts import order_folder, order_for, without_trained
from orchestrator.evaluation.records import (
    ORDER_FILE,
    EvalOrder,
    Evaluation,
    evaluation_key,
    held_out_loss,
    latest_evaluation,
)
from orchestrator.evaluation.scoring import Scored
from orchestrator.launch.inference import InferenceRequest, plan_inference, source_of
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.lineage.results import find_result
from orchestrator.messages.errors import InputError
from orchestrator.planning.estimates.inference import evaluation_hours
from orchestrator.recipe.load import override
from orchestrator.runs.jobs.inference import EvaluateJob
from orchestrator.runs.records import codec
from orchestrator.runs.status import read_status
from orchestrator.storage.base import Store

_MOST_TOKENS_SEARCHED = 50_000_000  # They are downloaded for it.


class RunEvaluation:
    """`sets` change the run's `eval` section. With none but the metric, the latest evaluation will do."""

    def __init__(self, store: Store, run: str, step: int | None, sets: Sequence[str]) -> None:
        self.store, self.run, self.result = store, run, find_result(store, run, step)
        of_metric = [each for each in sets if each.startswith("eval.metric=")]
        judge = [*of_metric, "eval.path=-"]  # A recipe takes no metric without prompts.
        self._metric = override(self.result.spec.recipe, judge).eval.metric if of_metric else None
        self._is_asked = len(sets) > len(of_metric)
        self.order = self._order(sets if self._is_asked else ())

    def found(self) -> Evaluation | None:
        store, run, step = self.store, self.run, self.result.step
        if self._is_asked and self.order:
            found, metric = (
                codec.read_if_whole(store, evaluation_key(run, step, self.order), Evaluation),
                self.order.metric,
            )
            # Asking again gets 16 bits, on a machine that holds them.
            return found.replace(order=found.order.replace(metric=metric)) if found and not found.in_4_bits else None
        found = latest_evaluation(store, run, step)
        return found and found.replace(order=found.order.replace(metric=self._metric or found.order.metric))

    def plan(self, options: LaunchOptions, sets: Sequence[str] = ()) -> LaunchPlan:
        """Plans the run that generates the answers. These `sets` change that run's recipe, such as its GPUs."""
        assert self.order
        request = InferenceRequest(
            EvaluateJob(model=source_of(self.result), runs_benchmarks=bool(self.order.tasks)),
            evaluation_hours(self.result.spec, self.order),
            {"order": ORDER_FILE},
            needs_base=not self.result.spec.recipe.training.from_scratch,
            folders={"workdir": order_folder(self.order)},
        )
        return plan_inference(self.store, self.result, request, options, sets)

    def held_out(self) -> tuple[float | None, float | None]:
        """The loss that training measured, before and at this step."""
        return read_status(self.store, self.run).eval_loss_before, held_out_loss(self.store, self.run, self.result.step)

    def to_json(self, found: Evaluation | None) -> dict[str, Any]:
        scored, sides = found and Scored(found), {}
        for side, held_out in zip(("base", "tuned"), self.held_out(), strict=True):
            own = (
                scored.side_json(getattr(found, side))
                if scored
                else {"loss": None, "score": None, "score_range": None, "cut_off": None, "tasks": {}}
            )
            sides[side] = own | {"loss": held_out if own["loss"] is None else own["loss"], "held_out_loss": held_out}
        return {
            "run": self.run,
            "step": self.result.step,
            "metric": found.order.metric if found else None,
            **sides,
            "samples": scored.samples_json() if scored else [],
        }

    def _order(self, sets: Sequence[str]) -> EvalOrder | None:
        spec, stored = self.result.spec, None
        if "eval" in spec.uploads:  # The prompts' file may not be on this computer.
            stored = codec.read(self.store, spec.uploads["eval"] + ORDER_FILE, EvalOrder)
        if not sets:
            return stored
        if not (spec.recipe.wants_evaluation or any(each.startswith(("eval.path", "eval.tasks")) for each in sets)):
            raise InputError(f"{self.run} has no prompts to evaluate. Give a file of them with --path.")
        settings = override(spec.recipe, sets).eval
        is_same = settings.model_copy(update={"metric": spec.recipe.eval.metric}) == spec.recipe.eval
        is_named = any(each.startswith("eval.path=") for each in sets) and Path(settings.path or "").exists()
        if stored and is_same and not is_named:  # A file that is named again may have been edited.
            return stored.replace(metric=settings.metric)
        assert spec.data
        with TemporaryDirectory() as scratch:
            data = PackedData(self.store, spec.data, Path(scratch))
            order = order_for(settings, ModelTokenizer(self.run, data.tokenizer_files()))
            is_searched = order.prompts and spec.data.tokens <= _MOST_TOKENS_SEARCHED
            return without_trained(order, data.every_trained()) if is_searched else order
