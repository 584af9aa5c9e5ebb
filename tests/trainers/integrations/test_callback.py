"""Tests `orch.OrchCallback` in this process, without `orch launch`. tests/examples runs it under a worker."""

import os
import signal

import numpy as np
import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from orch import InputError, OrchCallback
from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store

pytestmark = pytest.mark.slow
ROWS = Dataset.from_list([{"text": f"{a} plus {a} is {2 * a}."} for a in range(16)])


class SigtermAtStep(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture
def train(tiny_model, tmp_path_factory):
    def train(store=None, notice_at=None, keep=9, **settings):
        """Returns the trained weights and the trainer's state.

        Each call has a fresh output_dir, as a new machine has. An epoch is four steps.
        """
        set_seed(0)
        settings = {"max_steps": 10, "learning_rate": 0.02, "logging_steps": 1, "save_strategy": "no"} | settings
        folder, plain = (
            tmp_path_factory.mktemp("out"),
            {"use_cpu": True, "bf16": False, "gradient_checkpointing": False},
        )
        trainer = SFTTrainer(
            model=AutoModelForCausalLM.from_pretrained(tiny_model),
            args=SFTConfig(str(folder), per_device_train_batch_size=4, report_to="none", **plain, **settings),
            train_dataset=ROWS,
            eval_dataset=ROWS.map(lambda row: {"text": "~" * 20}),  # The loss on these rows rises as training goes on.
            processing_class=AutoTokenizer.from_pretrained(tiny_model),
            peft_config=LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear"),
            callbacks=[SigtermAtStep(notice_at)],
        )
        if store:
            trainer.add_callback(OrchCallback(trainer, store=store, name="sft", every_steps=4, keep=keep))
        trainer.train()
        weights = [weight.tolist() for weight in trainer.model.parameters() if weight.requires_grad]
        return weights, trainer.state

    return train


def test_trl_saves_on_a_notice_and_ends_as_it_does_without_the_callback(train, tmp_path):
    for step in (3, 8):
        with pytest.raises(SystemExit):
            train(tmp_path, notice_at=step)
    weights, _ = train(tmp_path)

    assert weights == train()[0]
    store = open_store(str(tmp_path))
    assert [manifest.step for manifest in list_checkpoints(store, "sft")] == [3, 4, 8, 10]
    assert read_metrics(store, "sft").step.tolist() == list(range(1, 11))
    again, state = train(tmp_path)  # This is what happens after a kill between the last save and the export.
    assert (again, state.global_step) == (weights, 10)


def test_the_best_checkpoint_survives_the_loss_of_output_dir(train, tmp_path):
    settings = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True, "max_steps": 12}
    with pytest.raises(SystemExit):
        train(tmp_path, notice_at=9, **settings)
    weights, state = train(tmp_path, **settings)
    assert state.best_global_step < 9
    assert weights == train(**settings)[0]


def test_misuse_of_the_callback_is_refused_with_the_reason(train, tmp_path):
    with pytest.raises(InputError, match=r"OrchCallback\(trainer\)"):
        OrchCallback()
    with pytest.raises(InputError, match="save_only_model"):
        train(tmp_path, save_only_model=True)


@pytest.mark.parametrize(("strategy", "notice_at"), [("steps", 7), ("epoch", 4)])
def test_the_best_step_is_kept_where_the_trainer_tracks_none(train, strategy, notice_at, tmp_path):
    settings = {"eval_strategy": strategy, "eval_steps": 3, "keep": 1}
    with pytest.raises(SystemExit):
        train(tmp_path, notice_at=notice_at, **settings)
    train(tmp_path, **settings)
    store = open_store(str(tmp_path))
    best = int(np.nanargmin(read_metrics(store, "sft").eval_loss)) + 1
    assert best < 7 and [manifest.step for manifest in list_checkpoints(store, "sft")] == [best, 10]
