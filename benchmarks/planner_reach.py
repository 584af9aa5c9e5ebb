"""Finds by the plan how long a sequence and how large a mixture fit on H100s, for planner.py."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from harness import Figure
from planner_cases import GPT_OSS, GPT_OSS_120B, LLAMA_8B, LLAMA_70B, QWEN_MIXTURE

from orchestrator.defaults.training import derive_settings
from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from orchestrator.planning.model_setup import basic_setup
from orchestrator.planning.performance.fit import Fit, Misfit, find_fits
from orchestrator.planning.performance.speed import Cluster
from orchestrator.recipe.schema import Recipe
from orchestrator.system.gpus import Gpu, find_gpu

RAM_GIB_PER_GPU = 180  # Machines with H100s commonly list 180 to 256 GiB for each.
_STEP_TOKENS, _MOST_TOKENS = 1000, 8_000_000
LONGEST = (
    (LLAMA_8B, "qlora", 1, 350_000),
    (LLAMA_70B, "qlora", 1, 90_000),
    (GPT_OSS, "qlora", 1, None),
    (LLAMA_8B, "full", 8, 1_000_000),
)


def recipe_for(model: str, method: str, seq_len: int, **train) -> Recipe:
    settings = {"model": model, "method": method, "data": {"path": "none", "seq_len": seq_len}, "train": train}
    return derive_settings(Recipe.model_validate({"name": "reach"} | settings), None).recipe


def best_fit(recipe: Recipe, config: dict, gpu: Gpu, count: int, ram_gib: float) -> Fit | Misfit:
    work = workload(recipe, read_architecture(config, recipe.model), None, basic_setup(recipe, config))
    return find_fits(work, recipe.train, Cluster(gpu, count)).best(ram_gib)


def longest_sequence(model: str, method: str, gpu: Gpu, count: int, ram_gib: float) -> int:
    """Returns the most tokens of one sequence that the plan fits, with its default margins."""

    def is_too_long(seq_len: int) -> bool:
        recipe = recipe_for(model, method, seq_len, batch_size=1)
        return isinstance(best_fit(recipe, builtin_config(model), gpu, count, ram_gib), Misfit)

    lengths = range(32 * _STEP_TOKENS, _MOST_TOKENS, _STEP_TOKENS)
    return lengths[bisect_left(lengths, True, key=is_too_long)] - _STEP_TOKENS


def reach_figures() -> Iterator[Figure]:
    h100 = find_gpu("H100")

    def on_h100s(count: int, model: str, method: str, seq_len: int = 2048, **train) -> Fit | Misfit:
        recipe = recipe_for(model, method, seq_len, **{"batch_size": 64} | train)
        return best_fit(recipe, builtin_config(model), h100, count, RAM_GIB_PER_GPU * count)

    for model, method, count, target in LONGEST:
        tokens = longest_sequence(model, method, h100, count, RAM_GIB_PER_GPU * count)
        yield Figure(f"reach: {model.partition('/')[2]} {method} on {count} H100, tokens", tokens, target, True)
    for method in ("lora", "qlora"):
        fewest = min(
            (count for count in (1, 2, 4, 8) if isinstance(on_h100s(count, GPT_OSS_120B, method), Fit)),
            default=math.inf,
        )
        yield Figure(f"reach: gpt-oss-120b {method}, fewest H100", fewest, 8)
    # DeepSpeed's expert parallelism trains these families in full. It can save no more than ZeRO-3's waiting.
    for model in (QWEN_MIXTURE, "mistralai/Mixtral-8x7B-v0.1"):
        step = on_h100s(8, model, "full").step
        name = f"reach: {model.partition('/')[2]} full on 8 H100, waiting for transfers, %"
        yield Figure(name, 100 * step.communication / step.total_s)
    for compiled, published in ((True, "torchtitan: 1.28"), (False, "uncompiled")):
        bf16, fp8 = (
            on_h100s(8, LLAMA_8B, "pretrain", 8192, batch_size=8, zero_stage=2, compile=compiled, precision=precision)
            for precision in ("bf16", "fp8")
        )
        yield Figure(f"reach: fp8's speed over bf16's ({published})", bf16.step.total_s / fp8.step.total_s)
