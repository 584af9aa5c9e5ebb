"""Takes steps on two ranks whose images differ in number. test_ranks.py runs it in torchrun."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from tests.trainers.train.builders import CPU, LEANEST, forget_deepspeed
from tests.trainers.train.images.setting import ImageSetting
from tests.trainers.train.parallel.sharded_families import settings_with_low_thresholds
from trainers.train.batches import examples_of
from trainers.train.hardware import join_ranks
from trainers.train.parallel import zero
from trainers.train.step import evaluate, weights_are_healthy


class Case(NamedTuple):
    model: str
    method: str
    is_frozen: bool
    execution: dict
    objective: str = "sft"


ZERO_2, ZERO_3, SHARED = {"zero_stage": 2}, {"zero_stage": 3}, {"context_parallel": 2}
IN_CI = {
    "a frozen tower under ZeRO-3": Case("qwen3_vl", "lora", True, ZERO_3),
    "a tower that learns under ZeRO-3": Case("qwen3_vl", "full", False, ZERO_3 | LEANEST),
    "a tower that learns under ZeRO-2": Case("mistral3", "full", False, ZERO_2),
    "adapters on a tower without ZeRO": Case("mistral3", "lora", False, {}),
}
CASES = IN_CI | {
    **{
        f"{model} learns under ZeRO-3": Case(model, "full", False, ZERO_3)
        for model in ("qwen3_5", "qwen2_5_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3", "idefics3")
    },
    **{
        f"{model} with a shared context": Case(model, "full", False, SHARED)
        for model in ("qwen3_5", "qwen3_vl", "gemma3", "gemma4", "idefics3")
    },
    "a shared context under ZeRO-3": Case("qwen3_vl", "lora", False, SHARED | ZERO_3 | LEANEST),
    "a frozen tower under ZeRO-2": Case("gemma4", "full", True, ZERO_2),
    "a frozen tower beside sharded weights that learn": Case("gemma3", "full", True, ZERO_3),
    "4 bits": Case("idefics3", "qlora", True, {}),
    "4 bits under ZeRO-3": Case("idefics3", "qlora", False, ZERO_3),
    "DPO under ZeRO-3": Case("qwen3_vl", "lora", False, ZERO_3, "dpo"),
    "DPO under ZeRO-2": Case("idefics3", "full", True, ZERO_2, "dpo"),
}


@cache
def setting_of(folder, model, objective):
    return ImageSetting(model, folder / f"{model}-{objective}", pack=False, objective=objective)


def first_step(folder, name, hardware=CPU):
    """Returns the loss with the gradients, and the held-out loss."""
    case = CASES[name]
    setting = setting_of(folder, case.model, case.objective)
    by_count = {len(examples_of([sequence])[0].images): sequence for sequence in setting.batch}
    execution = case.execution if hardware.ranks > 1 else {}
    trainer = setting.trainer(case.method, hardware, is_frozen=case.is_frozen, micro_batch_size=1, **execution)
    if case.objective == "dpo":
        trainer.objective.reference.score_batch(trainer.learner, list(by_count.values()))
    trainer.fill_adapters()
    # No rank has an image, then one has no rows, and then their numbers of images differ, also between micro-batches.
    for counts in ((0, 0), (1,), (1, 2), (0, 0), (2, 0, 0, 0, 1)):
        trainer.accumulate([by_count[count] for count in counts])
    batch = [by_count[2], by_count[0]]
    gradients = trainer.loss_and_gradients(batch)
    assert weights_are_healthy(trainer.learner, batch)
    return gradients, evaluate(trainer.learner, [batch], trainer.objective).mean


def settings_with_little_prefetch(*arguments):
    """Returns settings under which a tiny model is gathered bit by bit, as a large one is."""
    settings = settings_with_low_thresholds(*arguments)
    settings["zero_optimization"]["stage3_prefetch_bucket_size"] = 2000
    return settings


def main(folder, names):
    own = folder / os.environ["RANK"]
    for name in names:  # Once the ranks have joined, transformers writes a model only on the first.
        setting_of(own, CASES[name].model, CASES[name].objective)
    hardware, results = join_ranks(deterministic=True, needs_group=True), {}
    zero.deepspeed_settings = settings_with_little_prefetch
    for name in names:
        forget_deepspeed()
        print(name, file=sys.stderr)
        results[name] = first_step(own, name, hardware)
    if hardware.rank == 0:
        torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
