"""Tests which GPUs are chosen to evaluate or serve a model."""

from orchestrator.launch.inference import gpus_for
from orchestrator.models.dimensions import Dimensions, kv_cache_bytes


def test_70b_in_16_bits_needs_one_b200_or_two_h200s_and_8b_fits_24_gb():
    large, small = gpus_for(2 * 70.6e9, 64), gpus_for(2 * 8.0e9, 32)
    assert {"B200-SXM:1", "H200-SXM:2", "H100-SXM:4", "L40S:4"} <= set(large)
    # Two H100s hold the weights, and leave too little for a few long conversations.
    assert not {"H200-SXM:1", "H100-SXM:2", "L40S:2"} & set(large)
    assert "L4:1" in small and not any(name.startswith(("T4", "MI300X")) for name in small)


def test_the_number_of_gpus_divides_the_attention_heads():
    assert {name.rpartition(":")[2] for name in gpus_for(1e9, 14)} == {"1", "2"}
    assert {name.rpartition(":")[2] for name in gpus_for(1e9, 40, kv_heads=10)} == {"1", "2"}


def test_the_longest_conversation_fits_beside_the_weights():
    llama = Dimensions(
        {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}, "8B"
    )
    assert kv_cache_bytes(llama, 8192) == 2**30
    assert "L4:1" in gpus_for(2 * 8.0e9, 32, 8, kv_cache_bytes(llama, 8192))
    assert "L4:1" not in gpus_for(2 * 8.0e9, 32, 8, kv_cache_bytes(llama, 65_536))
    windowed = llama.replace({"layer_types": ["full_attention", "sliding_attention"] * 16, "sliding_window": 4096})
    assert kv_cache_bytes(windowed, 8192) == 0.75 * 2**30
