"""Tests that transformers' Trainer, given the same examples padded and unpacked, has the built-in trainer's losses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, get_scheduler

from orchestrator.data.prepared.reader import PackedData
from orchestrator.runs.journal import load_spec
from tests.trainers.train.builders import TinyTrainer, base_in, recipe_for, uneven_batch
from tests.trainers.train.conftest import STEPS, WARMUP_STEPS
from trainers.train.batches import unpack
from trainers.train.optimizer.adamw import Schedule


def collate_padded(batches):
    (batch,) = batches
    examples = [tuple(map(torch.tensor, example[:2])) for sequence in batch for example in unpack(sequence)]
    return {
        "input_ids": pad_sequence([tokens for tokens, _ in examples], True),
        "attention_mask": pad_sequence([torch.ones_like(tokens) for tokens, _ in examples], True),
        "labels": pad_sequence([tokens.masked_fill(~trained, -100) for tokens, trained in examples], True, -100),
    }


class EarlyWarmupTrainer(Trainer):
    """Warms up one step earlier than Trainer, so that the first learning rate is above zero, as it is in orch."""

    def create_scheduler(self, num_training_steps, optimizer=None):
        usual = super().create_scheduler(num_training_steps, optimizer).lr_lambdas[0]
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: usual(done + (done < WARMUP_STEPS))
        )
        return self.lr_scheduler


def train_with_transformers(model, batches, folder):
    """Trains with transformers' Trainer, and returns the loss and the gradient norm of each step."""
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        warmup_steps=WARMUP_STEPS,
        learning_rate=0.01,
        weight_decay=0.1,
        lr_scheduler_type="cosine",
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = EarlyWarmupTrainer(model, arguments, collate_padded, batches)
    trainer.train()
    return {key: [row[key] for row in trainer.state.log_history[:STEPS]] for key in ("loss", "grad_norm")}


@pytest.mark.slow
def test_a_full_fine_tune_through_orch_launch_has_the_losses_of_transformers(runs, tmp_path):
    spec = load_spec(runs.store, runs.unbroken("full"))
    data = PackedData(runs.store, spec.data, tmp_path / "data")
    batches = [data.batch(step, spec.recipe.train.batch_size, 0) for step in range(1, STEPS + 1)]

    log = train_with_transformers(AutoModelForCausalLM.from_pretrained(runs.model), batches, tmp_path)

    np.testing.assert_allclose(runs.metrics("full").loss, log["loss"], rtol=1e-5)
    np.testing.assert_allclose(runs.metrics("full").grad_norm, log["grad_norm"], rtol=1e-4)


@pytest.mark.slow
def test_lora_on_packed_batches_has_the_losses_of_transformers(tiny_model, tmp_path):
    recipe = recipe_for("lora", learning_rate=0.01, weight_decay=0.1, warmup_steps=WARMUP_STEPS)
    trainer, schedule = TinyTrainer(base_in(tiny_model), recipe), Schedule.of(recipe, STEPS)
    batches = [uneven_batch(step % 2) for step in range(STEPS)]
    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
    model.load_state_dict(trainer.engine.model.lm.state_dict())

    ours = [trainer.step(batch, step, schedule.rate(step)) for step, batch in enumerate(batches, 1)]
    log = train_with_transformers(model, batches, tmp_path)

    np.testing.assert_allclose([loss for loss, _ in ours], log["loss"], rtol=1e-5)
    np.testing.assert_allclose([norm for _, norm in ours], log["grad_norm"], rtol=1e-4)


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant"])
@pytest.mark.parametrize(("warmup_steps", "total_steps"), [(0, 1), (0, 7), (3, 20), (9, 5)])
def test_the_learning_rate_schedules_match_those_of_transformers(kind, warmup_steps, total_steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    reference = get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, warmup_steps, total_steps)
    for step in range(1, total_steps + 1):
        ours = Schedule(kind, 0.5, warmup_steps, total_steps)
        assert replace(ours, from_zero=True).rate(step) == pytest.approx(reference.get_last_lr()[0])
        ahead = 0.5 / warmup_steps if step <= warmup_steps else 0  # Our warm-up is one step ahead.
        assert ours.rate(step) == pytest.approx(reference.get_last_lr()[0] + ahead) and ours.rate(step) > 0
        optimizer.step()
        reference.step()


def test_the_rate_decays_to_its_floor():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    reference = get_scheduler("cosine_with_min_lr", optimizer, 0, 9, scheduler_specific_kwargs={"min_lr": 0.1})
    ours = Schedule.of(recipe_for("lora", learning_rate=0.5, min_learning_rate=0.1, warmup_steps=0), 9)
    for step in range(1, 10):
        assert ours.rate(step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize(
    ("ratio", "steps", "warmup_steps"), [(0.07, 100, 7), (0.05, 30, 2), (0, 100, 0), (None, 150, 4)]
)
def test_warm_up_can_be_a_share_of_the_steps(ratio, steps, warmup_steps):
    assert Schedule.of(recipe_for("lora", warmup_ratio=ratio), steps).warmup_steps == warmup_steps
