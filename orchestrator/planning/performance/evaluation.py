"""Estimates how long the `eval` section takes: loading the base and the result, answering, and any benchmarks."""

import math
from pathlib import Path

from orchestrator.planning.performance.memory import base_weight_bytes
from orchestrator.planning.performance.sampling import DEQUANTISE_BYTES, LAYER_DECODE_S
from orchestrator.planning.performance.speed import SUSTAINED
from orchestrator.planning.performance.workload import Workload
from orchestrator.recipe.schema import Eval
from orchestrator.system.gpus import Gpu

# A batch of answers has room for about this much even where the weights nearly fill the GPU.
_BATCH_ROWS, _BATCH_TOKENS = 16, 16_384
_PROMPT_TOKENS = 256
_START_S = 20.0
_LOAD_GB_S = 1.0
_CHOICES = 4
# These lm-eval benchmarks score given choices and generate no text. Each maps to its number of subtasks, and a subtask
# has `max_rows` rows.
_SCORED_TASKS = {
    **dict.fromkeys(("arc_easy", "arc_challenge", "boolq", "hellaswag", "lambada_openai", "openbookqa"), 1),
    **dict.fromkeys(("piqa", "sciq", "truthfulqa_mc1", "truthfulqa_mc2", "winogrande"), 1),
    "mmlu": 57,
}
_WRITTEN_SUBTASKS = {"bbh": 27, "minerva_math": 7, "mmlu_pro": 14}
_TASK_NEW_TOKENS = 256  # This is lm-eval's default.
_COUNTED_BYTES = 30_000_000


def count_prompts(settings: Eval) -> int:
    """Returns the most prompts that there can be. A small local file with a row on each line may have fewer."""
    if not settings.path:
        return 0
    path = Path(settings.path)
    try:
        if (
            path.suffix.lower() in (".jsonl", ".csv", ".tsv")
            and path.is_file()
            and path.stat().st_size < _COUNTED_BYTES
        ):
            return min(settings.max_rows, len(path.read_bytes().splitlines()))
    except OSError:
        pass  # A plan can do without the file, and a launch reports it.
    return settings.max_rows


def evaluation_s(settings: Eval, prompts: int, work: Workload, gpu: Gpu) -> float:
    """Returns the seconds that the evaluation takes.

    Every answer counts at its full length, since a batch lasts as long as its longest answer and a base model seldom
    stops. Layers that are spread over several GPUs run one after another, so more GPUs are no quicker than one.
    """
    model, weight_bytes = work.model, base_weight_bytes(work)
    read_s = (weight_bytes + DEQUANTISE_BYTES * work.quantised_params) / (gpu.memory_gb_s * 1e9 * SUSTAINED)
    token_s = read_s + LAYER_DECODE_S * model.layers * (1 + work.training.adapter)
    flops_per_s = gpu.peak_tflops * 1e12 * gpu.attainable * SUSTAINED
    pass_s = token_s + 2 * (model.active_body_params + model.head_params) * _PROMPT_TOKENS / flops_per_s

    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_TOKENS // (_PROMPT_TOKENS + settings.max_new_tokens)))
    answers_s = math.ceil(prompts / batch_rows) * settings.max_new_tokens * token_s + 2 * prompts * pass_s
    # lm-eval takes one row at a time.
    tasks_s = settings.max_rows * sum(
        _SCORED_TASKS[task] * _CHOICES * pass_s
        if task in _SCORED_TASKS
        else _WRITTEN_SUBTASKS.get(task, 1) * (pass_s + _TASK_NEW_TOKENS * token_s)
        for task in settings.tasks
    )
    models = 1 if work.training.from_scratch else 2
    return _START_S + models * (work.base_bytes / 1e9 / _LOAD_GB_S + answers_s + tasks_s)
