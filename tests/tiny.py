"""Writes a real but tiny Llama, with data and a recipe, without importing torch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, INTERMEDIATE, KEY_VALUE_SIZE, LAYERS = 32, 64, 16, 2


def write_tiny_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(symbols[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(symbols),
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(len(symbols)), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _weights(vocabulary):
    matrices = {"model.embed_tokens": (vocabulary, HIDDEN), "lm_head": (vocabulary, HIDDEN)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        matrices |= {f"{layer}.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"}
        matrices |= {f"{layer}.self_attn.{name}_proj": (KEY_VALUE_SIZE, HIDDEN) for name in "kv"}
        matrices |= {f"{layer}.mlp.{name}_proj": (INTERMEDIATE, HIDDEN) for name in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = (HIDDEN, INTERMEDIATE)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.1, shape) for name, shape in matrices.items()}
    weights |= {name: np.ones(HIDDEN) for name in norms}
    return {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}


def write_tiny_recipe(folder, model):
    rows = [{"prompt": f"What is {a} plus {b}?", "completion": f"It is {a + b}."} for a in range(8) for b in range(8)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "name": "tiny",
        "model": str(model),
        "method": "lora",
        "data": {"path": "sums.jsonl", "seq_len": 128},
        "train": {"steps": 12, "batch_size": 4, "learning_rate": 0.01},
        "lora": {"rank": 4, "dropout": 0.1},
        "checkpoint": {"store": "store", "every_steps": 4},
    }
    (folder / "tiny.yaml").write_text(json.dumps(recipe, indent=2))
    return folder / "tiny.yaml"
