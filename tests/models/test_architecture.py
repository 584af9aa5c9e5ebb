"""Tests how a model's architecture and size are read from its config."""

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture

LLAMA = builtin_config("meta-llama/Llama-2-7b-hf")


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("meta-llama/Llama-2-7b-hf", 6_738_415_616),
        ("NousResearch/Llama-2-13b-chat-hf", 13_015_864_320),
        ("meta-llama/Llama-2-70b-hf", 68_976_648_192),
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8_030_261_248),
        ("meta-llama/Llama-3.2-1B", 1_235_814_400),
        ("TinyLlama/TinyLlama-1.1B-Chat-v1.0", 1_100_048_384),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("mistralai/Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("mistralai/Mixtral-8x7B-v0.1", 46_702_792_704),
        ("Qwen/Qwen2.5-7B", 7_615_616_512),
        ("Qwen/Qwen3-8B", 8_190_735_360),
        ("Qwen/Qwen3-4B-Instruct-2507", 4_022_468_096),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
    ],
)
def test_built_in_models_have_their_published_size(model, published):
    assert read_architecture(builtin_config(model), model).params == pytest.approx(published, rel=1e-4)


def test_other_models_are_not_built_in():
    assert builtin_config("someone/Llama-2-7b-hf") is None
    assert builtin_config("meta-llama/Llama-2-7b-hf-pruned") is None


def test_a_token_passes_only_some_experts():
    mixtral = read_architecture(builtin_config("mistralai/Mixtral-8x7B-v0.1"), "config.json")
    assert mixtral.active_body_params + 2 * mixtral.head_params == pytest.approx(12.9e9, rel=0.01)


def test_a_nested_config_counts_its_default_sizes_and_its_vision_tower():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    gemma = read_architecture({"model_type": "gemma3", "text_config": text, "vision_config": vision}, "config.json")
    assert gemma.params == pytest.approx(4.30e9, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "no causal language model of the type t5"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "it has an encoder"),
        ({"model_type": "bert"}, "attend to later ones"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "attend to later ones"),
        ({"num_local_experts": 8}, "gives no num_experts_per_tok"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers must be a whole number of a plausible size"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": -2}, "num_hidden_layers must be a whole number"),
        ({"intermediate_size": ["a"]}, "intermediate_size must be a whole number"),
        ({"hidden_size": float("nan")}, "hidden_size must be a whole number"),
    ],
)
def test_a_config_that_cannot_be_trained_or_read_is_refused(changes, message):
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        read_architecture(LLAMA | changes, "config.json")
