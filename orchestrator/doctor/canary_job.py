"""The canary's job: a small Llama that learns sums from random weights, so that nothing has to be downloaded."""

import json
import math
import secrets
from pathlib import Path

import numpy as np
import safetensors
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs import checkup

BUDGET_USD = 1.0
STEPS, KILL_AFTER_STEP = 40, 20
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}


def write_sample(folder: Path) -> Recipe:
    """Writes the canary's model config, tokenizer, data and recipe into a folder, and returns the recipe."""
    _write_model(folder / "model")
    rows = ({"text": f"{a} plus {b} is {a + b}."} for a in range(40) for b in range(40))
    (folder / "sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    recipe = {
        "name": f"doctor-{secrets.token_hex(3)}",
        "model": "./model",
        "method": "pretrain",
        "data": {"path": "sums.jsonl", "seq_len": _CONFIG["max_position_embeddings"]},
        "train": {"steps": STEPS, "batch_size": 4, "learning_rate": 3e-3, "deterministic": True},
        "env": {checkup.ENV_VARIABLE: "1"},
        "checkpoint": {"every_steps": KILL_AFTER_STEP},
        "compute": {"nodes": 1},
        "limits": {"budget_usd": BUDGET_USD, "capacity_wait_hours": 0.05, "stall_minutes": 10},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return load_recipe(folder / "recipe.yaml")


def _write_model(folder: Path) -> None:
    folder.mkdir()
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(symbols[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    (folder / "config.json").write_text(json.dumps(_CONFIG | {"vocab_size": len(symbols)}))


def count_weights(export: Path) -> int:
    """Returns the number of weights in an export. Raises OrchError if any is not finite."""
    count = 0
    for name, tensor in safetensors.deserialize((export / "model.safetensors").read_bytes()):  # type: ignore[no-untyped-call]
        values = np.frombuffer(tensor["data"], {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor["dtype"]])
        # NumPy has no bf16, so such a value is read as the upper half of an fp32.
        if not np.isfinite((values.astype("<u4") << 16).view("<f4") if tensor["dtype"] == "BF16" else values).all():
            raise OrchError(f"The exported {name} holds values that are not numbers.")
        count += math.prod(tensor["shape"])
    return count
