"""Tests adapters on experts against PEFT's own forward pass, which adds them to a copy of the weights."""

import json
import re
from dataclasses import replace

import pytest
import torch

from orchestrator.defaults.training import derive_settings
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import text_settings
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.conformance.checkpoints import write_checkpoint
from tests.support import orch, orch_json
from tests.trainers.train.builders import TinyTrainer, assert_same_gradients, base_in, recipe_for, sequence
from trainers.train.modeling import build
from trainers.train.modeling.parts import expert_weights

BATCH = [sequence((3, 9), (3, 20), (1, 4), seed=1), sequence((5, 15), (2, 1), seed=2)]
# These differ in the order of the matrices' dimensions, in biases, in gating, and in where the scores apply.
KINDS = ["mixtral", "qwen3_5_moe_text", "gpt_oss", "llama4_text", "gemma4/experts", "deepseek_v3", "nemotron_h"]


def trainer_for(folder, method, rank=8, **execution):
    base = replace(base_in(folder), setup=ModelSetup(quantises_experts=True))
    recipe = recipe_for(method, {"experts": True, "rank": rank}, max_grad_norm=0)
    return TinyTrainer(base, recipe, **execution).fill_adapters()


def choose_every_expert(folder):
    """Changes the config so that rounding cannot send a token to other experts, which would change its gradient."""
    experts, path = Dimensions(text_settings(base_in(folder).settings), "").find("experts"), folder / "config.json"
    path.write_text(re.sub(r'("(num_experts_per_tok|top_k_experts)": )\d+', rf"\g<1>{experts}", path.read_text()))


@pytest.mark.parametrize("method", ["lora", "qlora"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_the_gradients_are_those_of_peft(kind, method, tmp_path, monkeypatch):
    folder = write_checkpoint(kind, tmp_path / "model")
    ours = trainer_for(folder, method).loss_and_gradients(BATCH)
    monkeypatch.setattr(build, "route_sparsely", lambda *_, **__: None)

    assert_same_gradients(ours, trainer_for(folder, method).loss_and_gradients(BATCH))
    assert all(gradient.any() for name, gradient in ours[1].items() if "experts" in name)


@pytest.mark.parametrize("kind", KINDS)
def test_in_bf16_the_gradients_are_as_near_to_fp32_as_those_of_peft(kind, tmp_path, monkeypatch):
    choose_every_expert(folder := write_checkpoint(kind, tmp_path / "model"))

    def result(precision):
        loss, gradients = trainer_for(folder, "lora", precision=precision).loss_and_gradients(BATCH)
        return loss, torch.cat([gradient.flatten() for gradient in gradients.values()])

    our_loss, ours = result("bf16")
    monkeypatch.setattr(build, "route_sparsely", lambda *_, **__: None)
    (_, theirs), (exact_loss, exact) = result("bf16"), result("fp32")
    assert our_loss == pytest.approx(exact_loss, rel=0.005)
    assert (ours - exact).norm() < 1.3 * (theirs - exact).norm() < 0.2 * exact.norm()


def test_any_rank_works_although_grouped_products_need_multiples_of_8(tmp_path, monkeypatch):
    folder = write_checkpoint("mixtral", tmp_path / "model")
    ours = trainer_for(folder, "lora", rank=3).loss_and_gradients(BATCH)
    monkeypatch.setattr(build, "route_sparsely", lambda *_, **__: None)
    assert_same_gradients(ours, trainer_for(folder, "lora", rank=3).loss_and_gradients(BATCH))


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_the_backward_pass_keeps_no_copy_of_the_experts(method, tmp_path):
    folder = write_checkpoint("gpt_oss", tmp_path / "model")
    trainer, structure, saved = trainer_for(folder, method), base_in(folder).structure, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        trainer.accumulate(BATCH)

    shapes = {tuple(sorted(structure.get_parameter(name).shape)) for name in expert_weights(structure)}
    weights = {weight.data_ptr() for weight in trainer.engine.model.parameters()}
    whole = [tensor for tensor in saved if tuple(sorted(tensor.shape)) in shapes]
    assert all(tensor.data_ptr() in weights for tensor in whole) and bool(whole) == (method == "lora")


@pytest.mark.slow
def test_a_run_that_began_without_adapters_on_its_experts_is_resumed_and_repeated_without(runs, tmp_path):
    """Earlier versions left `lora.experts` unset for the mixtures that train padded."""
    model = write_checkpoint("olmoe", tmp_path / "model")
    runs.launch("unadapted", f"model={model}", "lora.dropout=0", "lora.experts=false", "train.steps=4")
    stored = json.loads(runs.store.get(key := RunKeys("unadapted").spec))
    del stored["recipe"]["lora"]["experts"]
    runs.store.put(key, json.dumps(stored).encode())

    orch("init", tmp_path / "again.yaml", "--from", "run:unadapted", "--store", runs.store.url)
    status = orch_json("resume", "unadapted", "--store", runs.store.url, "--set", "train.steps=6")

    assert (status["state"], status["step"]) == ("succeeded", 6)
    assert load_recipe(tmp_path / "again.yaml").lora.experts is False
    assert derive_settings(load_recipe(tmp_path / "again.yaml", ["lora.experts=null"]), None).recipe.lora.experts
