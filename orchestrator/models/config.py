"""Reads a model's config.json, and gives the facts that follow from one or two of its keys."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.models.files import model_file
from orchestrator.recipe.schema import Recipe

Settings = dict[str, Any]

BNB_4BIT = "4-bit bitsandbytes"
DEQUANTISED_FORMATS = ("mxfp4", "fp8")  # These formats have no backward pass, so they are dequantised on loading.
_MAX_BYTES = 4_000_000
# In these architectures the trainer can keep packed examples apart, and the logits are a plain product with the output
# matrix. The tests compare each with its implementation in transformers. Other architectures train unpacked.
PACKED_ARCHITECTURES = frozenset(
    {"gemma", "gpt2", "gpt_neox", "gpt_oss", "llama", "mixtral", "olmo2", "phi3", "qwen2", "smollm3"}
    | {"gemma3", "gemma3_text", "gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"}
    | {"llama4", "llama4_text", "mistral", "mistral3", "ministral3"}
    | {"qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
    | {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3", "smolvlm"}
)
_CAPS_ATTENTION_BY_DEFAULT = ("gemma2", "vaultgemma")
_OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "qwen3_5")
_FIXED_POSITION_TABLE = ("gpt2", "gpt_neo", "gpt_bigcode", "gptj", "codegen", "opt", "biogpt")


def read_settings(
    model: str, revision: str | None, filename: str = "config.json", max_bytes: int = _MAX_BYTES
) -> Settings | None:
    """Returns the object in one of the model's JSON files, or None if the model has no such file."""
    if (path := model_file(model, revision, filename)) is None:
        return None
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is too big for a model's settings, which may hold {max_bytes:,} bytes.")
    try:
        return parse_settings(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_config(model: str, revision: str | None) -> Settings:
    if config := read_settings(model, revision):
        return config
    raise InputError(f"model: {model} has no config.json. Give a hub id, or a folder in the Hugging Face format.")


def model_config(recipe: Recipe) -> Settings:
    """Returns the model's config with its text part at the top level, or an empty one if there is no config.json."""
    config = (read_settings(recipe.model, recipe.revision) if recipe.model else None) or {}
    return config | text_part(config)


def parse_settings(content: bytes, where: str) -> Settings:
    try:
        settings = json.loads(content, object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise InputError(f"{where} must hold a JSON object.")
    return settings


def _special_float(value: Settings) -> object:
    """Decodes the form in which transformers writes infinity: {"__float__": "Infinity"}."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


def text_part(config: Mapping[str, Any]) -> Settings:
    """Returns the settings of the text model, which a multimodal config nests under `text_config`."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else dict(config)


def can_pack(config: Mapping[str, Any]) -> bool:
    """Returns whether the trainer can lay this model's examples end to end, and compute their logits in chunks."""
    text, kind = text_part(config), str(config.get("model_type"))
    capped = text.get("attn_logit_softcapping") or (text.get("final_logit_softcapping") and "gemma4" not in kind)
    kinds = {kind, str(text.get("model_type") or kind)} - {f"{kind}_text"}
    return kinds <= PACKED_ARCHITECTURES and not (capped or is_bidirectional(config))


def caps_attention(text: Mapping[str, Any]) -> bool:
    """Returns whether the text model soft-caps its attention scores."""
    return bool(text.get("attn_logit_softcapping", text.get("model_type") in _CAPS_ATTENTION_BY_DEFAULT))


def overflows_fp16(text: Mapping[str, Any]) -> bool:
    """Returns whether the published weights give activations beyond fp16's range, as vLLM and Unsloth list them."""
    return str(text.get("model_type")).startswith(_OVERFLOW_FP16)


def is_bidirectional(config: Mapping[str, Any]) -> bool:
    """Returns whether text tokens attend to later ones, as in Gemma's embedding models and most of XLM's.

    The setting `vision` does not count, since it applies only among an image's tokens.
    """
    is_masked = config.get("model_type") == "xlm" and not config.get("causal")
    return is_masked or text_part(config).get("use_bidirectional_attention") in (True, "all")


def quantisation_settings(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or text_part(config).get("quantization_config")


def quantisation(config: Mapping[str, Any]) -> str | None:
    """Returns the format in which the weights were saved quantised, or None if they were not."""
    settings = quantisation_settings(config)
    if not isinstance(settings, dict):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BNB_4BIT if settings.get("load_in_4bit") else "8-bit bitsandbytes"
    return str(settings.get("quant_method") or "an unnamed format")


def without_quantisation(config: Mapping[str, Any]) -> Settings:
    return {
        key: without_quantisation(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def untie_embeddings(config: Mapping[str, Any]) -> Settings:
    """Returns the config with separate weights for the embeddings and the output."""
    nested = (
        {"text_config": untie_embeddings(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    )
    return {**config, **nested, "tie_word_embeddings": False}


def token_ids(*values: object) -> list[int]:
    """Returns the distinct ids in settings like `eos_token_id`, each of which may be an id, a list of ids or null."""
    listed = (token_id for value in values for token_id in (value if isinstance(value, list | tuple) else [value]))
    return list(dict.fromkeys(token_id for token_id in listed if isinstance(token_id, int)))


def positions(config: Mapping[str, Any]) -> int | None:
    """Returns the sequence length that the model was built for, if its config gives one."""
    length = config.get("max_position_embeddings") or config.get("n_positions") or config.get("max_seq_len")
    return length if isinstance(length, int) and length > 1 else None


def longest_input(config: Mapping[str, Any]) -> int | None:
    """Returns the length past which the model fails outright, or None if longer inputs only make it do badly."""
    return positions(config) if config.get("model_type") in _FIXED_POSITION_TABLE else None
