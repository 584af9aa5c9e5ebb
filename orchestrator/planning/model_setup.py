"""Decides how a run treats its base model: which tokens' embedding rows learn, and what its machines need."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from orchestrator.files.hub import HubUnreachable
from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.messages.units import list_some
from orchestrator.models.config import (
    BNB_4BIT,
    caps_attention,
    overflows_fp16,
    quantisation,
    read_config,
    read_settings,
    token_ids,
)
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.footprint import BNB_MAX_ELEMENTS
from orchestrator.models.parts import includes_embeddings, is_expert, is_tower
from orchestrator.models.sizing import measure_architecture, read_architecture
from orchestrator.models.support import text_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DataInfo, ModelSetup

# An embedding row counts as untrained if its cosine with an unused row reaches a threshold. Chat tuning moves a row
# very little: SmolLM2's end-of-turn row goes from 1.000 to 0.991. So where the base claims to know a token, the
# stricter threshold applies.
_UNTRAINED_COSINE, _STRICT_UNTRAINED_COSINE = 0.98, 0.9995


def basic_setup(recipe: Recipe, config: Mapping[str, Any]) -> ModelSetup:
    """Returns the part of the set-up that does not depend on the data."""
    text = text_settings(config)
    return ModelSetup(
        quantises_experts=recipe.train.zero_stage != 3 and not _has_too_many_experts(recipe, config),
        linear_attention=any(key.startswith("linear_") and key.endswith(("heads", "config")) for key in text),
        caps_attention=caps_attention(text),
        overflows_fp16=overflows_fp16(text) and not recipe.training.from_scratch,
        balances_experts=recipe.training.from_scratch and Dimensions(text, str(recipe.model)).find("experts") > 1,
    )


def _has_too_many_experts(recipe: Recipe, config: Mapping[str, Any]) -> bool:
    """Returns whether a layer's experts are too large for bitsandbytes to quantise to 4 bits.

    The largest tensor holds two of the three matrices of all the layer's experts.
    """
    dimensions = Dimensions(text_settings(config), model := str(recipe.model))
    at_most = (
        2
        * dimensions.find("experts")
        * dimensions.find("hidden")
        * (dimensions.find("expert_ffn") or dimensions.find("ffn"))
    )
    if at_most <= BNB_MAX_ELEMENTS or not (recipe.training.quantised or quantisation(config) == BNB_4BIT):
        return False
    architecture = measure_architecture(config, WeightFiles(model, recipe.revision))
    return 2 * architecture.most_expert_params // 3 > BNB_MAX_ELEMENTS


def decide_setup(recipe: Recipe, data: DataInfo, *, smoke: bool = False) -> tuple[ModelSetup, list[str]]:
    """Returns the whole set-up, and the notes to show to the user."""
    from orchestrator.data.tokenizing.tokenizer import load_tokenizer  # Both modules are slow to import.
    from orchestrator.models.untrained_tokens import untrained_rows

    assert recipe.model and recipe.data
    config = read_config(recipe.model, recipe.revision)
    setup, text_config = basic_setup(recipe, config), text_settings(config)
    if data.images or recipe.data.max_image_pixels:
        processor = load_tokenizer(recipe).image_processor
        setup = setup.replace(
            has_images=bool(data.images), image_processor=None if isinstance(processor, str) else processor
        )
    if not (recipe.train.freeze_vision_tower or data.images or recipe.start.adapter):
        raise InputError("train.freeze_vision_tower is false, but the data has no images for it to learn from.")
    if recipe.training.from_scratch:
        return setup, []
    _check_targets(recipe, config)
    vocabulary = Dimensions(text_config, recipe.model).need("vocabulary")
    tokenizer = load_tokenizer(recipe)
    added = {tokenizer.backend.token_to_id(token) for token in recipe.data.add_tokens}
    if smoke:  # A smoke test's random weights have a row for every token, so no row needs resetting.
        return setup.replace(rows=tuple(sorted(added))), []
    generation = read_settings(recipe.model, recipe.revision, "generation_config.json") or {}
    stops = token_ids(*(part.get("eos_token_id") for part in (generation, config, text_config)))
    base_tokens = {*stops, *token_ids(*(part.get("bos_token_id") for part in (generation, config, text_config)))}
    is_chat_model = set(data.stop_tokens) <= set(stops)
    markers = {token for token in _marker_tokens(tokenizer, data) if token < vocabulary}
    cosine_thresholds = {
        token: _STRICT_UNTRAINED_COSINE if is_chat_model or token in base_tokens else _UNTRAINED_COSINE
        for token in markers
    }
    fresh: set[int] | None = set()
    if markers - base_tokens:
        fresh = None
        with suppress(HubUnreachable):
            fresh = untrained_rows(
                WeightFiles(recipe.model, recipe.revision),
                vocabulary,
                cosine_thresholds,
                {*data.stop_tokens, *added},
                stops,
            )
    # If the weights could not be read, these rows are trained but not reset, since only resetting can do harm.
    maybe_untrained = set() if is_chat_model or fresh is not None else markers - base_tokens
    first_added = load_tokenizer(recipe.changed("data", add_tokens=())).size if added else vocabulary
    fresh = (fresh or set()) | {token for token in added if first_added <= token < vocabulary}
    learnt = set(recipe.start.tokens)
    fresh -= learnt
    adapter_rows = learnt if recipe.start.adapter and recipe.training.adapter else set()
    setup = setup.replace(
        vocabulary=max(
            tokenizer.size if data.highest_token >= vocabulary else 0,
            *(token + 1 for token in learnt if token >= vocabulary),
            0,
        ),
        rows=tuple(sorted(fresh | maybe_untrained | {token for token in added | adapter_rows if token < vocabulary})),
        fresh_rows=tuple(sorted(fresh)),
    )
    if setup.vocabulary and recipe.training.adapter:
        _check_growth(recipe, text_config, vocabulary)
    if recipe.train.sampler == "vllm" and recipe.training.adapter and (setup.rows or setup.vocabulary):
        raise InputError(
            "train.sampler: vllm cannot load the rows that this adapter must learn for new tokens. Leave it out, or "
            "start from a model that knows its chat template."
        )
    notes = list(_notes(recipe, setup, vocabulary, [tokenizer.backend.id_to_token(token) for token in setup.rows]))
    # Programs that load an adapter stop generating at these tokens.
    base_stops = token_ids(generation.get("eos_token_id")) or stops
    base_stops = [token for token in base_stops if 0 <= token < min(vocabulary, tokenizer.size)]
    new_stops = tuple(token for token in data.stop_tokens if token not in base_stops)
    if new_stops and base_stops and recipe.training.adapter and recipe.training.objective.imitates:
        setup = setup.replace(closing_token=base_stops[0], new_stops=new_stops)
        new, known = (tokenizer.backend.id_to_token(token) for token in (new_stops[0], base_stops[0]))
        notes.append(f"{known} is trained after each example's last {new}, since the base stops only at that.")
    return setup, notes


def _marker_tokens(tokenizer: Any, data: DataInfo) -> Iterator[int]:
    """Yields the data's added tokens that mark structure. Some tokenizers also add runs of spaces or HTML tags."""
    declared, templates = tokenizer.backend.get_added_tokens_decoder(), "".join(tokenizer.chat_templates.values())
    for token in data.added_tokens:
        text = declared[token].content
        if text.strip() and (declared[token].special or text in templates or text in tokenizer.added):
            yield token


def _check_targets(recipe: Recipe, config: Mapping[str, Any]) -> None:
    """Raises if `lora.targets` names a module that the model lacks.

    Only models of a known family are checked, since transformers renames some modules of the others as it loads them.
    """
    named = {target.rpartition(".")[2] for target in recipe.lora.targets if not includes_embeddings([target])} - {
        "all-linear"
    }
    if not (named and recipe.training.adapter and (model := read_architecture(config, str(recipe.model))).family):
        return
    linears = {linear.name for layer, _ in model.kinds for linear in layer.linears}
    try:
        stored = WeightFiles(str(recipe.model), recipe.revision).names() if named - linears else []
    except HubUnreachable:
        return
    others = {part for name in stored if not (is_expert(name) or is_tower(name)) for part in name.split(".")}
    if stored and (unknown := min(named - linears - others, default=None)):
        hint = " For its experts, set lora.experts." if model.experts else did_you_mean(unknown, linears)
        raise InputError(
            f"lora.targets: {recipe.model} has no module {unknown}. Its layers have {', '.join(sorted(linears))}.{hint}"
        )


def _check_growth(recipe: Recipe, text: Mapping[str, Any], size: int) -> None:
    """Raises if an adapter cannot hold the new rows that a grown vocabulary needs."""
    problem = f"The data has tokens beyond the {size:,} of {recipe.model}, so its embeddings must grow."
    if includes_embeddings(recipe.lora.targets):
        raise InputError(
            f"{problem} An adapter cannot hold both new rows and lora.targets on the embeddings or the output. "
            "Leave those out of lora.targets: the new rows learn anyway."
        )
    if text.get("hidden_size_per_layer_input"):
        raise InputError(
            f"{problem} It has embeddings for each layer too, whose new rows an adapter cannot hold. "
            "Use tokens that it has, like <unused0>, or `method: full`."
        )


def _notes(recipe: Recipe, setup: ModelSetup, size: int, names: list[str]) -> Iterator[str]:
    adapter = recipe.training.adapter
    if adapter and names and includes_embeddings(recipe.lora.targets):
        yield f"The base has not learnt {list_some(names, 6)}. Their rows are left to lora.targets, and are not reset."
        return
    if setup.vocabulary:
        yield f"The model grows from {size:,} to {setup.vocabulary:,} tokens. The new rows are initialised and trained."
    if fresh := [name for token, name in zip(setup.rows, names, strict=True) if token in setup.fresh_rows]:
        yield f"The base never trained the rows of {list_some(fresh, 6)}. They are initialised afresh, and trained."
    if adapter and (others := [name for name in names if name not in fresh]):
        yield f"The rows of {list_some(others, 6)} are trained too."
    if adapter and (names or setup.vocabulary):
        yield "The adapter holds those rows. Servers that load only plain LoRA need `orch export --merge`."
