"""A model's context length: extends it by scaling the rotary embeddings (RoPE), and refuses lengths beyond it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.models.config import PACKED_ARCHITECTURES, Settings, positions, text_part
from orchestrator.models.support import text_settings
from orchestrator.recipe.schema import Recipe

# A model that is already scaled in one of these ways keeps its way, with a larger factor. One that is not gets YaRN.
_KINDS_WITH_A_FACTOR = ("linear", "yarn", "llama3")
# The tests check the scaling of these in transformers. GPT-2 has no rotary embeddings, and Phi-3 only its own scaling.
# Qwen's models for images count positions along three axes, and Idefics 3 and SmolVLM go by their text model.
_UNSCALED = {"gpt2", "phi3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3", "smolvlm"}
SCALABLE_ARCHITECTURES = (PACKED_ARCHITECTURES - _UNSCALED) | {"gemma2", "granite", "olmo3", "qwen2_moe"}
_MAX_FACTOR = 1024


def with_extended_context(config: Mapping[str, Any], recipe: Recipe) -> Settings:
    """Returns the config with the context that `extend_context` asks for. One that is long enough is left as it is."""
    target, text = recipe.extend_context, text_part(config)
    context = positions(text_settings(config)) if target else None
    if not target or target <= (context or 0):
        return dict(config)
    if context is None:
        raise InputError(f"extend_context: the config of {recipe.model} gives no context length. Leave the key out.")
    length_key = next((key for key in ("n_positions", "max_seq_len") if key in text), "max_position_embeddings")
    extended = text | {length_key: target}
    if not recipe.training.from_scratch:  # Random weights have learnt no positions that scaling would have to keep.
        extended |= _scaled_rope(config, context, target, str(recipe.model))
    return {**config, "text_config": extended} if isinstance(config.get("text_config"), dict) else extended


def _scaled_rope(config: Mapping[str, Any], context: int, target: int, model: str) -> Settings:
    """Returns the settings of the text model that scale its rotary embeddings, under the keys that its config uses."""
    text, kind = text_part(config), text_settings(config)["model_type"]
    if kind not in SCALABLE_ARCHITECTURES:
        raise InputError(f"extend_context: {model} has no rotary embeddings that orch can scale.")
    if target > _MAX_FACTOR * context:
        raise InputError(f"extend_context may be {_MAX_FACTOR:,} times the {context:,} tokens of {model} at most.")

    def scaled(rope: Settings) -> Settings:
        # A sliding window does not grow, so its layers stay as they are.
        if isinstance(rope.get("full_attention"), dict):
            return rope | {"full_attention": scaled(rope["full_attention"])}
        rope_type = rope.get("rope_type") or rope.get("type") or "default"
        if rope_type in _KINDS_WITH_A_FACTOR and rope.get("factor"):
            return rope | {"factor": rope["factor"] * target / context}
        if rope_type != "default":
            raise InputError(f"extend_context: {model} has {rope_type} rotary embeddings, which orch cannot scale.")
        yarn = {"rope_type": "yarn", "factor": target / context, "original_max_position_embeddings": context}
        return {key: value for key, value in rope.items() if key != "type"} | yarn

    key = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    settings: Settings = {key: scaled(text.get(key) or {})}
    if kind == "mixtral" and not text.get("head_dim"):  # transformers' YaRN fails on a Mixtral that leaves this unset.
        settings["head_dim"] = (sizes := text_settings(config))["hidden_size"] // sizes["num_attention_heads"]
    return settings


def context_of(config: Mapping[str, Any], recipe: Recipe) -> int | None:
    """Returns the context length that the recipe trains with, or None if the config gives none."""
    return positions(text_settings(with_extended_context(config, recipe)))


def check_within_context(config: Mapping[str, Any], recipe: Recipe, length: int, subject: str) -> None:
    """Raises InputError if a length is beyond the model's context. `subject` is the start of the message's sentence."""
    if (context := context_of(config, recipe)) is None or length + recipe.new_tokens <= context:
        return
    if recipe.new_tokens:
        raise InputError(
            f"{subject} {length:,} tokens and its answer {recipe.new_tokens:,}, but {recipe.model} has a context of "
            f"{context:,}. Lower {recipe.objective}.max_new_tokens or data.seq_len."
        )
    advice = f"Add --set data.seq_len={context}"
    longer = max(length, (recipe.data and recipe.data.seq_len) or 0)
    with suppress(InputError):
        with_extended_context(config, recipe.model_copy(update={"extend_context": longer}))
        advice += f", or extend the context with --set extend_context={longer}"
    raise InputError(f"{subject} {length:,} tokens, but {recipe.model} has a context of {context:,}. {advice}.")
