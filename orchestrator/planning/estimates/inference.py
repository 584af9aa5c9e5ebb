"""Estimates how long `orch eval` will take, before a machine has been chosen for it."""

from orchestrator.evaluation.records import EvalRequest
from orchestrator.messages.errors import OrchError
from orchestrator.planning.job import describe_job
from orchestrator.planning.performance.evaluation import evaluation_s
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.gpus import GPUS

_LEAST_HOURS = 0.5
_TYPICAL_GPU = next(gpu for gpu in GPUS if gpu.name == "L40S")


def evaluation_hours(spec: RunSpec, order: EvalRequest) -> float:
    """Returns the hours to plan and budget for. A model that cannot be read from this computer gets the minimum."""
    try:
        work = describe_job(spec.recipe, spec.data, spec.setup).work
    except OrchError:
        work = None
    if work is None:
        return _LEAST_HOURS
    asked = {"max_rows": order.max_rows, "max_new_tokens": order.max_new_tokens, "tasks": order.tasks}
    seconds = evaluation_s(spec.recipe.eval.model_copy(update=asked), len(order.prompts), work, _TYPICAL_GPU)
    return max(_LEAST_HOURS, seconds / 3600)
