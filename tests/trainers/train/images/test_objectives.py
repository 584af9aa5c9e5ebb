"""Tests the methods and objectives beside supervised fine-tuning on rows with images."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from tests.conformance.stages import load_with_transformers
from tests.support import orch_json
from tests.trainers.train.images.setting import ImageSetting
from tests.trainers.train.test_loop import assert_same_run
from tests.vision import WRITERS, own_inputs_by_tokens, own_loss, own_processor, write_vision_model
from trainers.train.batches import examples_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "is_frozen"), [("qwen3_vl", False), ("gemma3", True)])
def test_dpo_has_the_loss_and_gradients_that_transformers_log_probabilities_give(name, is_frozen, tmp_path):
    setting = ImageSetting(name, tmp_path, objective="dpo")
    trainer = setting.trainer("full", is_frozen=is_frozen)
    trainer.objective.reference.score_batch(trainer.learner, setting.batch)
    assert trainer.step(setting.batch, 1, 1e-3)[0] == pytest.approx(math.log(2))
    reference, policy = (load_with_transformers(setting.model) for _ in range(2))
    ours = {key: weight for key, weight in trainer.engine.model.lm.named_parameters() if weight.requires_grad}
    assert not policy.load_state_dict(ours, strict=False).unexpected_keys
    inputs = own_inputs_by_tokens(own_processor(setting.model), setting.rows, tmp_path)

    def log_probabilities(model):
        return torch.stack([-own_loss(model, inputs, [one]) * one.trained.sum() for one in examples_of(setting.batch)])

    rewards = 0.1 * (log_probabilities(policy) - log_probabilities(reference).detach())
    (expected := -logsigmoid(rewards[::2] - rewards[1::2]).mean()).backward()
    assert trainer.accumulate(setting.batch, 2) == pytest.approx(expected.item(), rel=1e-4) and expected < 0.68
    theirs = dict(policy.named_parameters())
    gradients = [torch.cat([side[key].grad.flatten() for key in ours]) for side in (ours, theirs)]
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "objective", "sets"),
    [
        ("gemma4", "sft", ["method=qlora"]),
        ("qwen3_5", "sft", ["method=qlora", "train.freeze_vision_tower=false", "train.precision=bf16"]),
        ("idefics3", "sft", ["method=pretrain"]),
        ("qwen3_vl", "sft", ["method=pretrain"]),
        ("mistral3", "dpo", ["method=lora"]),
        ("gemma3", "dpo", ["method=full", "dpo.loss=orpo"]),
        ("idefics3", "kto", ["method=lora"]),
    ],
)
def test_a_killed_run_learns_and_ends_with_the_unbroken_runs_bits(runs, model, objective, sets, tmp_path):
    WRITERS[objective](tmp_path, 20)
    sets = [*sets, f"model={write_vision_model(model, tmp_path / 'model')}", f"objective={objective}"]
    sets += [f"data.path={tmp_path}/rows.jsonl", "data.seq_len=400", "train.learning_rate=0.002"]
    status = runs.launch(name := f"images-{model}-{objective}".replace("_", "-"), *sets)
    runs.launch(f"{name}-killed", *sets, options=["--preempt-at", "5"])

    assert_same_run(runs, f"{name}-killed", name, tmp_path)
    assert status["eval_loss"] < status["eval_loss_before"]
    runs.export(name, tmp_path / "out")
    assert (tmp_path / "out/preprocessor_config.json").exists()
    if "method=pretrain" in sets:
        assert any("vis" in key for key in load_file(tmp_path / "out/model.safetensors"))


@pytest.mark.long
@pytest.mark.parametrize("model", ["qwen3_5", "gemma3", "gemma4", "mistral3", "idefics3"])
def test_a_smoke_test_trains_on_images(model, tmp_path):
    WRITERS["sft"](tmp_path, 40)
    recipe = {"model": str(write_vision_model(model, tmp_path / "model")), "data": {"path": "rows.jsonl"}}
    (tmp_path / "smoke.yaml").write_text(json.dumps(recipe | {"train": {"freeze_vision_tower": False}}))
    status = orch_json("launch", "smoke.yaml", "--smoke", cwd=tmp_path)
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
