"""Tests that tiled MLPs and offloaded activations change neither the loss nor the gradients."""

from dataclasses import replace

import pytest
import torch

from orchestrator.models.config import PACKED_ARCHITECTURES
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.trainers.train.builders import LEANEST, TinyTrainer, assert_same_gradients, base_in, recipe_for, sequence
from tests.trainers.train.test_architectures import small_base
from trainers.train.modeling import recomputation
from trainers.train.modeling.parts import feed_forward_blocks

BATCH = [sequence((3, 9), (3, 20), (1, 4), seed=1), sequence((5, 15), (2, 1), seed=2)]


def result_of(base, recipe, **execution):
    return TinyTrainer(base, recipe, **execution).fill_adapters().loss_and_gradients(BATCH)


@pytest.mark.parametrize("kind", sorted(PACKED_ARCHITECTURES))
def test_every_packed_architecture_gives_the_plain_gradients_with_all_its_mlps_tiled(kind):
    base, recipe = small_base(kind), recipe_for("pretrain", max_grad_norm=0)
    trainer, tokens = TinyTrainer(base, recipe, **LEANEST), []
    blocks = feed_forward_blocks(trainer.engine.model.lm)
    for linear in (part for block in blocks for part in block.children()):
        linear.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[-2]))

    assert_same_gradients(trainer.loss_and_gradients(BATCH), result_of(base, recipe))
    assert len(blocks) >= base.config().get_text_config().num_hidden_layers
    assert max(tokens, default=0) <= 16 * 8 and (16 in tokens or base.config().get_text_config().num_local_experts)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("execution", [{"tiled_mlp": True}, LEANEST | {"tiled_mlp": False}, LEANEST])
@pytest.mark.parametrize(
    ("kind", "method"), [("llama", "full"), ("llama", "lora"), ("llama", "qlora"), ("gpt_oss", "qlora")]
)
def test_each_method_gives_the_plain_gradients(kind, method, execution, precision):
    base = replace(small_base(kind), setup=ModelSetup(quantises_experts=True))
    recipe = recipe_for(method, {"experts": kind == "gpt_oss"}, max_grad_norm=0)
    actual, expected = (result_of(base, recipe, precision=precision, **settings) for settings in (execution, {}))
    assert_same_gradients(actual, expected, precision)


def test_the_routers_are_balanced_as_without_tiles():
    base = replace(small_base("mixtral"), setup=ModelSetup(balances_experts=True))
    recipe = recipe_for("pretrain", max_grad_norm=0)
    assert_same_gradients(result_of(base, recipe, **LEANEST), result_of(base, recipe))


def test_a_recomputed_tile_draws_the_dropout_masks_of_its_forward_pass(tiny_model, monkeypatch):
    recipe = recipe_for("lora", {"dropout": 0.5}, max_grad_norm=0)
    recomputed = result_of(base_in(tiny_model), recipe, **LEANEST)
    monkeypatch.setattr(recomputation, "checkpoint", lambda function, *inputs, **_: function(*inputs))
    assert_same_gradients(recomputed, result_of(base_in(tiny_model), recipe, tiled_mlp=True))


def test_offloading_keeps_every_bit_of_an_input_that_fills_several_blocks(tiny_model, monkeypatch):
    blocks, host_block = [], recomputation.host_block
    monkeypatch.setattr(recomputation, "PINNED_BLOCK_BYTES", 1024)
    monkeypatch.setattr(recomputation, "host_block", lambda part: blocks.append(part.nbytes) or host_block(part))
    recipe = recipe_for("full", max_grad_norm=0)
    offloaded = result_of(base_in(tiny_model), recipe, activation_checkpointing=True, activation_offload=True)

    torch.testing.assert_close(offloaded, result_of(base_in(tiny_model), recipe), atol=0, rtol=0)
    config = base_in(tiny_model).config()
    assert max(blocks) == 1024 and sum(blocks) == 4 * config.num_hidden_layers * config.hidden_size * 63
