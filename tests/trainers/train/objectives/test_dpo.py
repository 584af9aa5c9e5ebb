"""Tests `objective: dpo` against TRL's DPOTrainer, and in whole runs."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.layout import RunKeys
from tests.support import orch
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, sequence
from tests.trainers.train.test_loop import assert_same_run
from trainers.train.batches import unpack
from trainers.train.kernels import chunked_cross_entropy

BETA = 0.3
BATCH = [sequence((4, 9), (4, 3), (7, 1), (7, 30), seed=1), sequence((20, 40), (20, 11), seed=2)]


def trainer_after_two_steps(model, method, **execution):
    """Returns a DPO trainer that has scored the batch with the reference model, and has then taken two steps."""
    recipe = recipe_for(method, lora={"dropout": 0.5}).model_copy(update={"objective": "dpo"}).changed("dpo", beta=BETA)
    trainer = TinyTrainer(base_in(model), recipe, **execution)
    trainer.objective.reference.score_batch(trainer.learner, BATCH)
    assert trainer.step(BATCH, 1, 1e-3)[0] == pytest.approx(math.log(2))
    trainer.step(BATCH, 2, 1e-3)
    trainer.objective.take_metrics(trainer.hardware)
    return trainer


def trl_loss_and_metrics(model, policy, tmp_path):
    from trl import DPOConfig, DPOTrainer

    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    config = DPOConfig(
        str(tmp_path), beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    trainer = DPOTrainer(
        policy, reference, config, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(model)
    )
    examples = [example for packed in BATCH for example in unpack(packed)]
    # Each side of a pair has its own random prompt, so TRL's collator takes the sides one at a time.
    sides = [
        {"prompt_ids": e.tokens[~e.trained].tolist(), "chosen_ids": e.tokens[e.trained].tolist(), "rejected_ids": []}
        for e in examples[::2] + examples[1::2]
    ]
    inputs = {name: tensor[: len(sides)] for name, tensor in trainer.data_collator(sides).items()}
    policy.train()
    loss = trainer.compute_loss(policy, inputs)
    loss.backward()
    return loss.item(), {name: values[-1] for name, values in trainer._metrics["train"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "packed"), [("full", True), ("full", False), ("lora", True)])
def test_the_loss_and_its_gradients_match_those_of_trl(tiny_model, method, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_cross_entropy, "LOGITS_PER_CHUNK", 5000)
    if not packed:
        monkeypatch.setattr("trainers.train.modeling.loss.can_pack", lambda _: False)
        monkeypatch.setattr("trainers.train.modeling.build.can_pack", lambda _: False)
    trainer = trainer_after_two_steps(tiny_model, method, micro_batch_size=1)
    assert trainer.batcher.packed == packed
    policy = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        policy = get_peft_model(policy, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    trl_weights = [weight for weight in policy.parameters() if weight.requires_grad]
    our_weights = [weight for weight in trainer.engine.model.parameters() if weight.requires_grad]
    for target, source in zip(trl_weights, our_weights, strict=True):
        target.data.copy_(source)

    loss = trainer.accumulate(BATCH, 3)
    expected, logged = trl_loss_and_metrics(tiny_model, policy, tmp_path)

    assert loss == pytest.approx(expected, rel=1e-4) and loss < 0.68
    for our_weight, trl_weight in zip(our_weights, trl_weights, strict=True):
        torch.testing.assert_close(our_weight.grad, trl_weight.grad, rtol=1e-3, atol=1e-4 * trl_weight.grad.abs().max())
    figures = {"margin": logged["rewards/margins"], "accuracy": logged["rewards/accuracies"]}
    assert trainer.objective.take_metrics(trainer.hardware) == pytest.approx(figures, rel=1e-3)


def test_a_rank_with_nothing_to_do_adds_nothing(tiny_model):
    trainer = trainer_after_two_steps(tiny_model, "full")
    trainer.batcher = replace(trainer.batcher, layout=ParallelLayout(3), rank=2)
    assert trainer.accumulate(BATCH, 3) == 0
    assert not any(weight.grad.any() for weight in trainer.engine.model.parameters())


@pytest.mark.slow
def test_a_killed_run_scores_its_pairs_once_and_ends_with_the_same_bits(runs, pairs, tmp_path):
    status = runs.launch("dpo", "method=full", *pairs)
    runs.launch("dpo-killed", "method=full", *pairs, options=["--preempt-at", "5"])

    assert_same_run(runs, "dpo-killed", "dpo", tmp_path)
    log = orch("logs", "dpo-killed", "--store", runs.store.url).stdout
    assert log.count("have scored 20 pairs") == len(runs.store.list(RunKeys("dpo-killed").reference)) == 1
    assert "margin" in log and "eval_accuracy" in log
    assert status["eval_loss"] < 0.5 and status["eval_loss_before"] == pytest.approx(math.log(2))


@pytest.mark.long
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_three_ranks_under_zero3_give_the_losses_of_one(runs, pairs, method):
    runs.launch(f"dpo-{method}-1", f"method={method}", *pairs)
    options = ["--ranks", "3,2", "--preempt-at", "5"]
    runs.launch(f"dpo-{method}-3", f"method={method}", "train.zero_stage=3", *pairs, options=options)
    np.testing.assert_allclose(runs.metrics(f"dpo-{method}-3").loss, runs.metrics(f"dpo-{method}-1").loss, rtol=0.01)
