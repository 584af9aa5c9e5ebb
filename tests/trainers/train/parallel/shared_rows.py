"""Takes one step of each case with context parallelism on four ranks. test_context.py runs it in torchrun."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from orchestrator.runs.records.training_inputs import ModelSetup
from tests.trainers.train.builders import CPU, LEANEST, TinyTrainer, base_in, forget_deepspeed, recipe_for, sequence
from tests.trainers.train.parallel.sharded_families import settings_with_low_thresholds
from trainers.train.hardware import join_ranks
from trainers.train.parallel import zero
from trainers.train.step import evaluate, weights_are_healthy

RANKS = 4
# Examples cross the ranks' boundaries, one rank of four has no trained token, and one group of two has no second pass.
BATCH = [
    sequence((30, 2), (1, 9), (3, 4), (3, 4), seed=1),
    sequence((5, 15), (2, 1), seed=2),
    sequence((2, 9), (2, 70), seed=3),
]


class Case(NamedTuple):
    model: str
    method: str
    execution: dict
    objective: str = "sft"
    precision: str = "fp32"


def shared(ranks, stage=0, **more):
    return {"context_parallel": ranks, "zero_stage": stage} | more


CASES = {
    "two groups": Case("llama", "full", shared(2)),
    "more ranks than key heads": Case("llama", "lora", shared(4, activation_checkpointing=True)),
    "4 bits": Case("llama", "qlora", shared(2, **LEANEST)),
    "ZeRO-2": Case("llama", "full", shared(2, 2, **LEANEST)),
    "ZeRO-3": Case("llama", "full", shared(2, 3, **LEANEST)),
    "ZeRO-3 in 4 bits": Case("llama", "qlora", shared(4, 3, **LEANEST)),
    "ZeRO-3 with tiles alone": Case("llama", "lora", shared(1, 3, tiled_mlp=True)),
    "bf16": Case("llama", "lora", shared(4, **LEANEST), precision="bf16"),
    "bf16 under ZeRO-3": Case("llama", "full", shared(4, 3, **LEANEST), precision="bf16"),
    "DPO": Case("llama", "full", shared(2), "dpo"),
    "DPO in bf16": Case("llama", "lora", shared(4, **LEANEST), "dpo", "bf16"),
    "DPO under ZeRO-3": Case("llama", "lora", shared(4, 3, **LEANEST), "dpo"),
    "windows and sinks": Case("gpt_oss", "full", shared(4, 3, **LEANEST)),
    "sharded experts with adapters": Case("gpt_oss", "lora", shared(2, 3, **LEANEST)),
    "sharded experts that are not recomputed": Case("mixtral", "lora", shared(2, 3)),
    "balanced routers": Case("mixtral", "pretrain", shared(4, tiled_mlp=True)),
    "chunks and scales by position": Case("llama4_text", "full", shared(4)),
    "linear attention": Case("qwen3_5_moe_text", "full", shared(4, 3, **LEANEST)),
    "shared keys": Case("gemma4", "full", shared(2, 3, **LEANEST)),
    "learned positions": Case("gpt2", "full", shared(4)),
    "frequencies by length": Case("phi3", "full", shared(4)),
}


def first_step(folder, name, hardware=CPU):
    """Returns the loss with the gradients, the held-out loss, and the objective's metrics."""
    case = CASES[name]
    base = replace(base_in(folder / case.model), setup=ModelSetup(balances_experts=case.method == "pretrain"))
    lora = {"experts": case.model in ("gpt_oss", "mixtral")}
    recipe = recipe_for(case.method, lora, max_grad_norm=0).model_copy(update={"objective": case.objective})
    execution = case.execution if hardware.ranks > 1 else {}
    trainer = TinyTrainer(base, recipe, hardware, micro_batch_size=1, precision=case.precision, **execution)
    if case.objective == "dpo":
        trainer.objective.reference.score_batch(trainer.learner, BATCH)
    trainer.fill_adapters()
    trainer.accumulate(BATCH)  # ZeRO-3 prefetches only once it has recorded a pass.
    gradients = trainer.loss_and_gradients(BATCH)
    metrics = trainer.objective.take_metrics(hardware)
    assert weights_are_healthy(trainer.learner, BATCH)
    return gradients, evaluate(trainer.learner, [BATCH], trainer.objective).mean, metrics


def main(folder):
    hardware, results = join_ranks(deterministic=True, needs_group=True), {}
    zero.deepspeed_settings = settings_with_low_thresholds
    for name in CASES:
        forget_deepspeed()
        print(name, file=sys.stderr)
        results[name] = first_step(folder, name, hardware)
    if hardware.rank == 0:
        torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
