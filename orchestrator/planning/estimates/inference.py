"""Estimates how long `orch eval` and `orch generate` will take, before a machine has been chosen."""

import math

from orchestrator.evaluation.records import EvalRequest
from orchestrator.messages.errors import OrchError
from orchestrator.models.architecture import Architecture
from orchestrator.planning.job import describe_job
from orchestrator.planning.performance.evaluation import evaluation_s
from orchestrator.planning.performance.sampling import LAYER_DECODE_S
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.gpus import GPUS

_LEAST_HOURS = 0.5
_TYPICAL_GPU = next(gpu for gpu in GPUS if gpu.name == "L40S")
_CHEAPEST_GPU = next(gpu for gpu in GPUS if gpu.name == "L4")
_WEIGHTS_PER_GPU = 17e9  # That GPU has room for this many bytes of weights.
_CONVERSATIONS = 32  # vLLM answers at least this many rows at once, which share each reading of the weights.
# Rows with images are answered by transformers, about this many at once.
_CONVERSATIONS_WITH_IMAGES = 8
_PATCHES_PER_TOKEN = 16  # No tower reads more patches than this for one token of a large image.
_INFERENCE_EFFICIENCY = 0.6
_VLLM_START_HOURS = 0.15  # This covers installing vLLM, loading the model and compiling its kernels.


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


def generation_hours(model: Architecture, prompt_tokens: int, new_tokens: int, *, with_images: bool = False) -> float:
    """Returns the hours to plan and budget for: for answers of full length on the slowest likely GPUs."""
    gpu, count = _CHEAPEST_GPU, math.ceil(2 * model.params / _WEIGHTS_PER_GPU)
    compute_s = 2 * (model.active_body_params + model.head_params) / (count * gpu.peak_tflops * 1e12 * gpu.attainable)
    read_s = 2 * model.params / (count * gpu.memory_gb_s * 1e9) / _CONVERSATIONS
    seconds = (prompt_tokens * compute_s + new_tokens * (compute_s + read_s)) / _INFERENCE_EFFICIENCY
    if with_images:
        seconds += new_tokens * model.layers * 2 * LAYER_DECODE_S / _CONVERSATIONS_WITH_IMAGES
        seconds += (
            prompt_tokens * 2 * _PATCHES_PER_TOKEN * model.tower_params / (gpu.peak_tflops * 1e12 * gpu.attainable)
        )
    return round(_VLLM_START_HOURS + seconds / 3600, 2)
