"""Estimates the memory and the time that sampling adds to a step, and those of a teacher."""

import math

from orchestrator.models import footprint
from orchestrator.models.architecture import Architecture
from orchestrator.planning.performance.workload import Workload
from orchestrator.runs.records.offers import ExecutionConfig

DEQUANTISE_BYTES = 30  # Unpacking a 4-bit weight takes as long as moving this many bytes.
LAYER_DECODE_S = 0.00075  # Under transformers, the host takes this long to launch one layer's kernels for a new token.
_VLLM_TOKEN_S = 0.003  # vLLM replays recorded kernels, so only its scheduling and sampling take the host's time.
_CACHE_PASSES = 5  # For each token, transformers copies the cache, repeats its shared heads, and reads it.
_HANDOVER_BYTES_PER_S = 0.5e9  # Trained weights reach vLLM at this speed, through a file.
_DRAW_BYTES_PER_LOGIT = 32  # A token is drawn from several copies of the scores, some in fp64.
_DIVERGENCE_BYTES_PER_LOGIT = 16
_TEACHER_ACCESSES = 10  # A teacher's unfused kernels read or write each of its activations this many times.


def rows_at_once(work: Workload, execution: ExecutionConfig, ranks: int) -> int:
    return footprint.sampled_at_once(execution.micro_batch_size or 1, math.ceil(work.batch_size / ranks))


def cache_bytes(work: Workload, execution: ExecutionConfig, ranks: int) -> float:
    """Returns the size of the KV cache when all the answers that are sampled together have their full length."""
    in_16_bits = rows_at_once(work, execution, ranks) * work.model.cache_bytes(work.seq_len + 1)
    # Under autocast, the rotary embeddings leave the keys of a model with fp32 weights in fp32.
    casts = not (work.training.adapter or execution.zero_stage)
    is_wide = work.sampling and not work.sampling.uses_vllm and (execution.precision == "fp32" or casts)
    return in_16_bits * (2 if is_wide else 1)


def lasting_bytes(work: Workload, execution: ExecutionConfig, ranks: int) -> float:
    """Returns what a teacher and vLLM hold on each GPU all through a step."""
    if not (sampling := work.sampling):
        return 0
    teacher = (4 if execution.precision == "fp32" else 2) * sampling.teacher.params if sampling.teacher else 0
    return teacher + sampling.uses_vllm * footprint.vllm_sampler_bytes(
        work.model.params, cache_bytes(work, execution, ranks)
    )


def working_bytes(work: Workload, execution: ExecutionConfig, ranks: int) -> float:
    """Returns the peak that transformers' sampling adds: while it reads the prompts, or at the answers' last token."""
    if not (sampling := work.sampling) or sampling.uses_vllm:
        return 0
    model, rows, cache = work.model, rows_at_once(work, execution, ranks), cache_bytes(work, execution, ranks)
    prompt_len, value_bytes = work.seq_len - sampling.new_tokens, 4 if execution.precision == "fp32" else 2
    prompts = min(rows, math.ceil(rows / sampling.samples) + 1)  # The samples of a prompt share one reading of it.
    # Eager attention, which gpt-oss needs for its sinks, holds every head's scores. SDPA holds only a mask.
    scores = (
        max(layer.heads for layer, _ in model.kinds) * 3
        if model.eager_attention or model.model_type == "gpt_oss"
        else 1
    )
    per_token = value_bytes * (_pass_width(model) + scores * prompt_len)
    reading = prompts * prompt_len * per_token + cache * prompts / rows * prompt_len / work.seq_len
    # One layer's keys and values exist again while they grow, and once more for every head that shares them.
    repeated = 2 * value_bytes * rows * work.seq_len * max(layer.q_width for layer, _ in model.kinds)
    drawing = _DRAW_BYTES_PER_LOGIT * rows * model.vocabulary
    return max(reading, cache + max(cache / model.layers + repeated, drawing))


def _pass_width(model: Architecture) -> int:
    """Returns the most activations that a token has at once in a pass without gradients."""
    return 6 * model.hidden + 4 * max(layer.active_ffn for layer, _ in model.kinds)


def teacher_pass_bytes(work: Workload, execution: ExecutionConfig) -> float:
    """Returns the activations of the teacher's forward pass over a micro-batch, which comes before the student's."""
    if not (teacher := work.teacher):
        return 0
    width = _pass_width(teacher) + (0 if teacher.packed else 3 * teacher.vocabulary)
    return (4 if execution.precision == "fp32" else 2) * width * (execution.micro_batch_size or 1) * work.seq_len


def divergence_bytes(work: Workload, execution: ExecutionConfig) -> float:
    """Returns what the teacher's predictions and the divergence from them add to the memory of the loss."""
    if not (teacher := work.teacher):
        return 0
    tokens = (execution.micro_batch_size or 1) * work.seq_len
    logits = min(tokens * work.model.vocabulary, footprint.LOGITS_PER_CHUNK if work.model.packed else math.inf)
    return _DIVERGENCE_BYTES_PER_LOGIT * logits + 4 * tokens * (
        teacher.hidden if teacher.packed else teacher.vocabulary
    )


def sampling_s(work: Workload, execution: ExecutionConfig, ranks: int, flops_per_s: float, bytes_per_s: float) -> float:
    """Returns the seconds for which a rank samples in a step, if every answer has its full length."""
    if not (sampling := work.sampling):
        return 0.0
    model, answers, rows = work.model, math.ceil(work.batch_size / ranks), rows_at_once(work, execution, ranks)
    prompt_len = work.seq_len * work.fill - sampling.new_tokens
    token_flops = 2 * (model.active_body_params + model.head_params)
    mean_cache = rows * model.cache_bytes(round(prompt_len + sampling.new_tokens / 2))
    if sampling.uses_vllm:
        token_s = _VLLM_TOKEN_S + (2 * model.params + mean_cache) / bytes_per_s + rows * token_flops / flops_per_s
        handover_s = 2 * work.trained_params / _HANDOVER_BYTES_PER_S
    else:
        read = 2 * model.params + DEQUANTISE_BYTES * work.quantised_params + _CACHE_PASSES * mean_cache
        busy_s = read / bytes_per_s + rows * token_flops / flops_per_s
        token_s, handover_s = math.hypot(busy_s, LAYER_DECODE_S * model.layers * (1 + work.training.adapter)), 0.0
    reading_s = math.ceil(answers / sampling.samples) * prompt_len * token_flops / flops_per_s
    return handover_s + reading_s + math.ceil(answers / rows) * sampling.new_tokens * token_s


def teacher_s(work: Workload, tokens: float, micro_batches: int, flops_per_s: float, bytes_per_s: float) -> float:
    """Returns the seconds of the teacher's forward passes over a rank's tokens."""
    if not (teacher := work.teacher):
        return 0.0
    flops = 2 * (teacher.active_body_params + teacher.head_params * work.trained_share)
    flops += 2 * work.attended_tokens * sum(count * layer.q_width for layer, count in teacher.kinds)
    values = sum(count * (4 * teacher.hidden + layer.active_ffn) for layer, count in teacher.kinds)
    moved = 2 * _TEACHER_ACCESSES * (values + 2 * teacher.vocabulary * work.trained_share)
    return tokens * (flops / flops_per_s + moved / bytes_per_s) + micro_batches * 2 * teacher.params / bytes_per_s
