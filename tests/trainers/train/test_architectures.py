"""Tests each architecture, shrunken as by `--smoke`, against transformers' own code on one example at a time."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING

from orchestrator.models.config import PACKED_ARCHITECTURES
from orchestrator.models.shrink import shrink
from tests.conformance.variants import VARIANTS
from tests.trainers.train.builders import TinyTrainer, origin_of, recipe_for, sequence
from trainers.export.folder import write_checked
from trainers.train.batches import trained_tokens, unpack
from trainers.train.kernels.attention import PACKED_ATTENTION
from trainers.train.modeling.base import Base

UNPACKED = ["bloom", "cohere", "falcon", "gemma2", "gptj", "granite", "lfm2", "opt", "phi"]
# The attention windows are shorter than the examples, and a model with two kinds of layer gets both.
MIXED_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
WINDOW = {"sliding_window": 6}
# These attention scales change within an example, so a position in the packed row would give the wrong scale.
LLAMA4 = {"attention_chunk_size": 6, "floor_scale": 5, "attn_scale": 0.5}
MINISTRAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 5,
    "llama_4_scaling_beta": 0.5,
}
CONFIG_OVERRIDES = {
    "gemma3": {"text_config": MIXED_LAYERS},
    "gemma3_text": MIXED_LAYERS,
    "gemma4": {"text_config": VARIANTS["gemma4"]["text_config"] | WINDOW},
    "gemma4_text": VARIANTS["gemma4/experts"]["text_config"] | WINDOW,
    "gemma4_unified": {"text_config": WINDOW},
    "gemma4_unified_text": WINDOW | {"final_logit_softcapping": 2.0},
    "gpt_oss": WINDOW,
    "llama4": {"text_config": LLAMA4},
    "llama4_text": LLAMA4 | {"num_experts_per_tok": 2, "interleave_moe_layer_step": 2},
    "ministral3": WINDOW | {"rope_parameters": MINISTRAL_ROPE},
    "mistral3": {"text_config": {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "llama": {"num_key_value_heads": 8, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "mixtral": {"sliding_window": 6},
    "phi3": {"sliding_window": 6},
    "qwen2": MIXED_LAYERS | {"use_sliding_window": True},
    **{kind: VARIANTS[kind] for kind in ("qwen2_vl", "qwen2_5_vl")},
    "qwen3": MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 6},
    "smollm3": MIXED_LAYERS | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
}
BATCH = [sequence((3, 9), (3, 9), (1, 4), seed=1), sequence((5, 15), (2, 1), seed=2)]


def small_base(kind):
    settings = shrink(CONFIG_MAPPING[kind](**copy.deepcopy(CONFIG_OVERRIDES.get(kind, {}))).to_dict())
    text = settings.get("text_config", settings)
    text |= {key: 0.0 for key in text if key.endswith(("dropout", "pdrop"))}
    text |= {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
    text |= {"vocab_size_per_layer_input": 258, "pad_token_id": 0} if "gemma4" in kind else {"pad_token_id": None}
    return Base(settings)


@pytest.mark.parametrize("kind", [*sorted(PACKED_ARCHITECTURES), *UNPACKED])
def test_packed_examples_do_not_attend_to_each_other(kind):
    trainer = TinyTrainer(small_base(kind), recipe_for("pretrain"))
    loss = trainer.accumulate(BATCH)

    plain = small_base(kind).load(torch.float32, torch.device("cpu")).train()
    expected = 0.0
    for tokens, trained in (map(torch.from_numpy, example[:2]) for packed in BATCH for example in unpack(packed)):
        labels = tokens.masked_fill(~trained, -100)
        share = plain(input_ids=tokens[None], labels=labels[None]).loss * trained.sum() / trained_tokens(BATCH)
        share.backward()
        expected += share.item()

    assert trainer.engine.model.packed == (kind not in UNPACKED)
    assert plain.num_parameters() < 2e7
    assert loss == pytest.approx(expected, rel=1e-5)
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (trainer.engine.model.lm, plain)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("method", ["lora", "pretrain"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma3_text", "mixtral", "qwen2_moe", "opt"])
def test_an_architecture_trains_with_activation_checkpointing_and_its_export_passes_the_check(
    kind, method, tmp_path, tiny_model
):
    recipe = recipe_for(method, {"dropout": 0.1})
    trainer = TinyTrainer(small_base(kind), recipe, activation_checkpointing=True)
    losses = [trainer.step(BATCH, step)[0] for step in (1, 2, 3)]
    write_checked(tmp_path, origin_of(small_base(kind), recipe, tiny_model), trainer.engine.whole_weights())

    assert losses[2] < losses[0]
    assert not any(PACKED_ATTENTION in path.read_text() for path in tmp_path.glob("*.json"))
