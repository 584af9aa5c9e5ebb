"""`objective: dpo`, judged by TRL's DPOTrainer and by whole runs."""

import json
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
from tests.trainers.train.parts import Rig, base_in, recipe_for, sequence
from tests.trainers.train.test_loop import assert_same_run
from trainers.train.batches import unpack
from trainers.train.kernels import chunked_cross_entropy

BETA = 0.3
BATCH = [sequence((4, 9), (4, 3), (7, 1), (7, 30), seed=1), sequence((20, 40), (20, 11), seed=2)]


def moved_rig(model, method, **shape):
    """It has scored the batch, and then taken two steps."""
    recipe = recipe_for(method, lora={"dropout": 0.5}).model_copy(update={"objective": "dpo"}).changed("dpo", beta=BETA)
    rig = Rig(base_in(model), recipe, **shape)
    rig.objective.reference.score_batch(rig.engine, rig.batcher, rig.hardware, BATCH)
    assert rig.step(BATCH, 1, 1e-3)[0] == pytest.approx(math.log(2))
    rig.step(BATCH, 2, 1e-3)
    rig.objective.take_metrics(rig.hardware)
    return rig


def by_trl(model, policy, tmp_path):
    from trl import DPOConfig, DPOTrainer

    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    config = DPOConfig(
        str(tmp_path), beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    trainer = DPOTrainer(
        policy, reference, config, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(model)
    )
    examples = [example for each in BATCH for example in unpack(each)]
    # Each side has its own made-up prompt, so TRL's collator takes them one at a time.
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
def test_the_loss_and_its_gradients_are_trls(tiny_model, method, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_cross_entropy, "LOGITS_PER_CHUNK", 5000)
    if not packed:
        monkeypatch.setattr("trainers.train.modeling.loss.can_pack", lambda _: False)
        monkeypatch.setattr("trainers.train.modeling.build.can_pack", lambda _: False)
    rig = moved_rig(tiny_model, method, micro_batch_size=1)
    assert rig.batcher.packed == packed
    policy = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        policy = get_peft_model(policy, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    theirs = [each for each in policy.parameters() if each.requires_grad]
    ours = [each for each in rig.engine.model.parameters() if each.requires_grad]
    for target, source in zip(theirs, ours, strict=True):
        target.data.copy_(source)

    loss = rig.accumulate(BATCH, 3)
    expected, logged = by_trl(tiny_model, policy, tmp_path)

    assert loss == pytest.approx(expected, rel=1e-4) and loss < 0.68
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-4 * other.grad.abs().max())
    figures = {"margin": logged["rewards/margins"], "accuracy": logged["rewards/accuracies"]}
    assert rig.objective.take_metrics(rig.hardware) == pytest.approx(figures, rel=1e-3)


def test_a_rank_with_nothing_to_do_adds_nothing(tiny_model):
    rig = moved_rig(tiny_model, "full")
    rig.batcher = replace(rig.batcher, layout=ParallelLayout(3), rank=2)
    assert rig.accumulate(BATCH, 3) == 0
    assert not any(each.grad.any() for each in rig.engine.model.parameters())


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": f"After {n}?", "chosen": f"It is {n + 1}.", "rejected": "No idea!"} for n in range(20)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["objective=dpo", f"data.path={tmp_path}/pairs.jsonl", "data.seq_len=64", "train.learning_rate=0.002"]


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
