"""Writes tiny random checkpoints, each in the transformers class that the published model's config names."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from orchestrator.models.shrink import shrink
from tests.conformance.facts import ENCODERS, model_class
from tests.conformance.variants import VARIANTS
from tests.tiny import write_tiny_model
from trainers.train.modeling.base import fit_tokenizer

MAX_PARAMS = 60e6


def full_settings(name):
    """Returns the full-size config as a dict.

    `name` is a model_type, with a variant after a slash if it has several.
    """
    kind = name.partition("/")[0]
    overrides = VARIANTS.get(name, {}) | ({"is_decoder": True} if kind in ENCODERS else {})
    settings = CONFIG_MAPPING[kind](**copy.deepcopy(overrides)).to_dict()
    # The decoder half of an encoder-decoder is published without the flag.
    is_half = settings.get("is_encoder_decoder") and model_class(kind).__name__.endswith("ForCausalLM")
    return settings | ({"is_encoder_decoder": False} if is_half else {})


def small_settings(name, tokenizer_files):
    settings = fit_tokenizer(shrink(full_settings(name)), tokenizer_files, exactly=True)
    return _with_larger_weights(settings)


def _with_larger_weights(settings):
    """Raises the range of the initial weights, because larger weights make mistakes show in the logits."""
    parts = {key: _with_larger_weights(value) for key, value in settings.items() if key == "text_config" and value}
    return settings | parts | ({"initializer_range": 0.08} if "initializer_range" in settings else {})


def tokenizer_files():
    with tempfile.TemporaryDirectory() as folder:
        return {path.name: path.read_bytes() for path in write_tiny_model(Path(folder)).glob("tokenizer*")}


def write_checkpoint(name, folder, tokenizer=None, **changes):
    """Writes a tiny model of architecture `name` with its tokenizer, and returns `folder`.

    `tokenizer` has the files of another tokenizer, and `changes` override the config.
    """
    files, kind = tokenizer or tokenizer_files(), name.partition("/")[0]
    settings = small_settings(name, files)
    for part in changes.keys() & {"text_config", "vision_config"}:
        changes[part] = (settings[part] or {}) | changes[part]
    config = CONFIG_MAPPING[kind].from_dict(settings | changes)
    with torch.device("meta"):
        params = model_class(kind)._from_config(config).num_parameters()
    assert params < MAX_PARAMS, f"The shrunken model still has {params:,} parameters."
    torch.manual_seed(1)
    shutil.rmtree(folder, ignore_errors=True)
    model_class(kind)._from_config(config, dtype=torch.float32).save_pretrained(folder)
    for file, content in files.items():
        (folder / file).write_bytes(content)
    return folder


def rewrite(folder, weights, quantisation):
    """Replaces the weights in `folder`, and adds `quantisation` to the config."""
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mxfp4(folder):
    """Writes a gpt_oss model whose experts are random MXFP4 data.

    Any bytes are valid MXFP4: a byte holds two 4-bit values, and every 32 values share a power of two as their scale.
    """
    weights = load_file(write_checkpoint("gpt_oss", folder) / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return rewrite(folder, weights, {"quant_method": "mxfp4"})
