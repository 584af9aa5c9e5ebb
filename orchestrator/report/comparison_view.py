"""Prepares the page that shows several runs side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.evaluation.records import latest_evaluation
from orchestrator.evaluation.scoring import ScoredEvaluation
from orchestrator.messages.units import usd, utc_time
from orchestrator.recipe.keys import differences, value_of
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import without_secrets
from orchestrator.report.charts import COLOURS, curves_chart
from orchestrator.report.facts import MAX_OTHER_METRICS
from orchestrator.report.series import downsample
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.streams.metrics import read_metrics, read_other_metrics
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel

MAX_RUNS = COLOURS


def comparison_view(store: Store, runs: Sequence[str]) -> dict[str, Any]:
    """Returns the variables of comparison.html."""
    statuses = in_parallel(lambda run: read_status(store, run), runs)
    metrics = in_parallel(lambda run: read_metrics(store, run), runs)
    held_out = [  # Each held-out curve starts with the loss before the first step.
        downsample(
            np.r_[0, run_metrics.step], np.r_[status.eval_loss_before or np.nan, run_metrics.eval_loss], max_points=150
        )
        for status, run_metrics in zip(statuses, metrics, strict=True)
    ]
    training = [downsample(run_metrics.step, run_metrics.loss, max_points=150) for run_metrics in metrics]
    figures = {"Training loss": training, "Held-out loss": held_out}
    if all(status.spec.recipe.training.objective.has_reward for status in statuses):
        others = [
            read_other_metrics(store, status.state.run, status.state.step, MAX_OTHER_METRICS) for status in statuses
        ]
        none = np.empty(0), np.empty(0)
        figures = {
            title: [downsample(*of_run.get(name, none), max_points=150) for of_run in others]
            for title, name in (("Reward", "reward"), ("Held-out reward", "eval_reward"))
        }
    charts = [
        curves_chart(title, [(f"c{index}", curves[index], run) for index, run in enumerate(runs)])
        for title, curves in figures.items()
    ]
    results = [_results(store, status) for status in statuses]
    same_data = len({status.spec.data and status.spec.data.fingerprint for status in statuses}) == 1
    return {
        "kind": "comparison",
        "name": " ".join(runs),
        "state": "",
        "live": not all(status.state.finished for status in statuses),
        "about": [f"{len(runs)} runs"],
        "written": utc_time(store.now()),
        "alerts": [] if same_data else ["These runs differ in their data, so their losses may not compare."],
        "tiles": [],
        "runs": runs,
        "curves": list(filter(None, charts)),
        "results": [
            (key, [result.get(key, "") for result in results])
            for key in {key: 0 for result in results for key in result}
        ],
        "settings": _differing_settings([without_secrets(status.spec.recipe) for status in statuses]),
        "recipe": "",
        "recipes": [status.spec.recipe for status in statuses],
    }


def _results(store: Store, status: Status) -> dict[str, str]:
    results = {
        "state": status.state.state.replace("_", " "),
        "step": f"{status.state.step:,}",
        "cost": usd(status.spent_usd),
    }
    results |= status.figures()
    if status.held_out is not None:
        results[f"held-out {status.spec.recipe.training.objective.held_out_name}"] = f"{status.held_out:.4f}"
    if evaluation := latest_evaluation(store, status.spec.name, status.state.result_step or status.state.step):
        results |= {
            f"{evaluation.order.source}: {name}".lstrip(": "): tuned
            for name, _, tuned in ScoredEvaluation(evaluation).rows()
        }
    return results


def _differing_settings(recipes: Sequence[Recipe]) -> list[tuple[str, list[str]]]:
    keys = {key: 0 for other in recipes[1:] for key in differences(recipes[0], other) if key != "name"}
    return [
        (key, ["" if (value := value_of(recipe, key)) is None else f"{value!s:.300}" for recipe in recipes])
        for key in keys
    ]
