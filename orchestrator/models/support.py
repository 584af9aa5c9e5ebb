"""Tells what the pinned transformers supports for each model type, and whether a recipe can train its model.

support.json is generated from transformers, and from training each architecture: `python -m tests.conformance`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.models.config import (
    BNB_4BIT,
    DEQUANTISED_FORMATS,
    can_pack,
    is_bidirectional,
    quantisation,
    text_part,
)
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.parts import includes_embeddings
from orchestrator.recipe.schema import Recipe

# vLLM applies an adapter to these model types under the names that PEFT gives. It ignores one whose names it lacks.
VLLM_ADAPTER_TYPES = ("gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3")
VLLM_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Support:
    """What support.json says about one model type."""

    causal: str = ""  # This names the class that AutoModelForCausalLM gives.
    multimodal: str = ""  # This names the class that AutoModelForImageTextToText gives.
    text_type: str = ""  # This is the model type of a nested text_config that names none.
    encoder: bool = False  # Tokens attend to later ones, unless the config sets `is_decoder`.
    eager: bool = False  # transformers has no SDPA for this type, so attention scores are held in memory.
    grouped_experts: bool = False  # transformers runs its experts as grouped products, which adapters can join.
    # These are the defaults of the text model's settings that the planner reads.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)  # This maps a usual key to this type's key for it.
    # These are the defaults of the vision tower's settings and of the image token, for a type that reads images.
    tower: Mapping[str, Any] = field(default_factory=dict)
    scale: float = 1.0  # This is the size of the type's default model, divided by what Llama's formula gives for it.
    refused: str = ""  # If the type cannot be trained at all, this is the reason.
    fails: Sequence[str] = ()  # The type fails these stages of the conformance test.


@cache
def supported() -> dict[str, Support]:
    """Returns the entries of support.json by model type."""
    entries = json.loads(files("orchestrator.models").joinpath("support.json").read_bytes())
    return {kind: Support(**entry) for kind, entry in entries.items()}


def support_of(config: Mapping[str, Any]) -> Support:
    return supported().get(str(config.get("model_type")), Support())


def text_support(config: Mapping[str, Any]) -> tuple[str, Support]:
    """Returns the type of the text model and its support. A wrapper like LLaVA can hold a text model of any type."""
    whole, text = support_of(config), text_part(config)
    kind = str(
        (text.get("model_type") or whole.text_type) if text != config else whole.text_type or text.get("model_type")
    )
    return kind, supported().get(kind, whole)


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the text part as transformers reads it: with its defaults, and each value under its usual key too."""
    kind, support = text_support(config)
    shared = {"tie_word_embeddings": config.get("tie_word_embeddings")}
    parts = support.defaults, text_part(config), shared
    given = {key: value for part in parts for key, value in part.items() if value is not None}
    usual = {name: given[spelling] for name, spelling in support.spellings.items() if spelling in given}
    return usual | given | {"model_type": kind}


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Returns whether the class that the config names is one for images and text."""
    support = support_of(config)
    names_text_only = support.causal != support.multimodal and config.get("architectures") == [support.causal]
    return bool(support.multimodal) and not names_text_only


def untrainable_reason(config: Mapping[str, Any]) -> str:
    """Returns why no method can train the model, or an empty string if one can."""
    support, text = support_of(config), text_settings(config)
    if not (support.causal or support.multimodal):
        kind = str(config.get("model_type"))
        return f"transformers has no causal language model of the type {kind:.40}, and orch runs no model's own code"
    if config.get("is_encoder_decoder") or text.get("is_encoder_decoder"):
        return "it has an encoder, and orch trains decoders"
    if is_bidirectional(config) or (text_support(config)[1].encoder and not text.get("is_decoder")):
        return "its tokens attend to later ones, so it would read the answers that it should predict"
    return support.refused


def check_supported(model: str, config: Mapping[str, Any]) -> None:
    if why := untrainable_reason(config):
        raise InputError(
            f"{model} cannot be trained, since {why}. "
            "Choose another model, or train this one with a `command` of your own."
        )


def most_context_ranks(config: Mapping[str, Any]) -> int:
    """Returns the most ranks that can share a sequence, each with equally many heads. Any divisor of it can too."""
    if not can_pack(config):
        return 1
    find = Dimensions(text_settings(config), str(config.get("model_type"))).find
    key_channels = 2 * find("linear_num_key_heads") * find("linear_key_head_dim")
    return math.gcd(find("heads"), find("linear_num_value_heads"), key_channels) or 1


def _check_long_context(recipe: Recipe, config: Mapping[str, Any]) -> None:
    ranks, most = recipe.train.context_parallel or 1, most_context_ranks(config)
    if not can_pack(config) and (ranks > 1 or recipe.train.tiled_mlp):
        key = "context_parallel" if ranks > 1 else "tiled_mlp"
        raise InputError(f"train.{key} is for the architectures that train packed, not {recipe.model}. Leave it out.")
    if most % ranks:
        raise InputError(
            f"train.context_parallel: {ranks} GPUs cannot share out the heads of {recipe.model}. "
            f"Use a number that divides {most}."
        )


def _check_sampler(recipe: Recipe, config: Mapping[str, Any]) -> None:
    """Raises InputError if vLLM would sample from another model than the one that is trained."""
    training, lora = recipe.training, recipe.lora
    is_plain_adapter = not (lora.use_dora or includes_embeddings(lora.targets)) and lora.rank <= VLLM_ADAPTER_RANKS[-1]
    problems = {
        f"the architecture {config.get('model_type')}": config.get("model_type") not in VLLM_ADAPTER_TYPES,
        "quantised weights": training.quantised or quantisation(config),
        "an adapter that is not plain LoRA": training.adapter and not is_plain_adapter,
        "an adapter with an extended context": training.adapter and recipe.extend_context,
        "fp16": recipe.train.precision == "fp16",
    }
    if recipe.train.sampler == "vllm" and (problem := next(filter(problems.get, problems), None)):
        raise InputError(f"train.sampler: vllm does not go with {problem}. Leave it out, to sample with transformers.")


def check_trainable(recipe: Recipe, config: Mapping[str, Any]) -> None:
    """Raises InputError if the recipe's way of training this model would fail on a rented machine."""
    training, model = recipe.training, str(recipe.model)
    check_supported(model, config)
    saved_as = None if training.from_scratch else quantisation(config)
    # bitsandbytes cannot save gpt-oss's experts, so such a checkpoint has a layout that transformers does not read.
    if saved_as not in (None, BNB_4BIT, *DEQUANTISED_FORMATS) or (
        saved_as == BNB_4BIT and config["model_type"] == "gpt_oss"
    ):
        raise InputError(
            f"{model} is saved in {saved_as:.40}, which orch cannot train. Name the model that it was made from; "
            "`method: qlora` quantises that as it loads."
        )
    if saved_as == BNB_4BIT and not training.adapter:
        raise InputError(
            f"{model} is saved in {saved_as}, whose weights cannot learn. Use --set method=qlora, "
            "or name the model that it was made from."
        )
    if saved_as == BNB_4BIT and recipe.train.precision == "fp8":
        raise InputError(
            f"{model} is saved in {saved_as}, whose layers cannot compute in fp8. Use --set train.precision=bf16."
        )
    stage = "qlora" if training.quantised or saved_as == BNB_4BIT else "lora" if training.adapter else "full"
    fails = support_of(config).fails
    if stage in fails:
        others = " or ".join(method for method in ("lora", "qlora", "full") if method not in fails)
        raise InputError(
            f"{model} cannot be trained this way: with {stage}, {config['model_type']} fails orch's conformance test. "
            f"Use {f'`method: {others}`' if others else 'another model'}."
        )
    _check_long_context(recipe, config)
    _check_sampler(recipe, config)
    lora = recipe.lora
    if training.adapter and lora.experts and (lora.dropout or lora.use_dora):
        raise InputError(
            "PEFT's adapters on experts take neither dropout nor DoRA. "
            "With lora.experts, use --set lora.dropout=0 --set lora.use_dora=false."
        )
