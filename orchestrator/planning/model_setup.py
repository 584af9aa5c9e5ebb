"""Decide how a run treats its base: which tokens' rows learn, and what its machines need."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from orchestrator.files.hub import HubUnreachable
from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.messages.units import some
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
from orchestrator.models.footprint import BNB_MOST_ELEMENTS
from orchestrator.models.parts import is_expert, is_tower, names_tables
from orchestrator.models.sizing import measure_architecture, read_architecture
from orchestrator.models.support import text_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DataInfo, ModelSetup

# Chat tuning moves a row very little: SmolLM2's end-of-turn row goes from a cosine of 1.000 with the unused rows
# to 0.991. So where the base claims to know a token, only an exact twin counts.
_TWIN, _EXACT_TWIN = 0.98, 0.9995


def basic_setup(recipe: Recipe, config: Mapping[str, Any]) -> ModelSetup:
    """All that does not depend on the data."""
    text = text_settings(config)
    return ModelSetup(
        quantises_experts=recipe.train.zero_stage != 3 and not _has_too_many_experts(recipe, config),
        linear_attention=any(key.startswith("linear_") and key.endswith(("heads", "config")) for key in text),
        caps_attention=caps_attention(text),
        overflows_fp16=overflows_fp16(text) and not recipe.training.from_scratch,
        balances_experts=recipe.training.from_scratch and Dimensions(text, str(recipe.model)).find("experts") > 1,
    )


def _has_too_many_experts(recipe: Recipe, config: Mapping[str, Any]) -> bool:
    """For 4 bits. One tensor holds two of the three matrices of all a layer's experts."""
    keys = Dimensions(text_settings(config), model := str(recipe.model))
    at_most = 2 * keys.find("experts") * keys.find("hidden") * (keys.find("expert_ffn") or keys.find("ffn"))
    if at_most <= BNB_MOST_ELEMENTS or not (recipe.training.quantised or quantisation(config) == BNB_4BIT):
        return False
    found = measure_architecture(config, WeightFiles(model, recipe.revision))
    return any(2 * found.expert_params_in(layer) // 3 > BNB_MOST_ELEMENTS for layer, _ in found.kinds)


def decide_setup(recipe: Recipe, data: DataInfo, *, smoke: bool = False) -> tuple[ModelSetup, list[str]]:
    """With what to tell the user."""
    from orchestrator.data.tokenizer import load_tokenizer  # Both are slow to import.
    from orchestrator.models.rows import untrained_rows

    assert recipe.model and recipe.data
    config = read_config(recipe.model, recipe.revision)
    setup, text = basic_setup(recipe, config), text_settings(config)
    if recipe.training.from_scratch:
        return setup, []
    _check_targets(recipe, config)
    size = Dimensions(text, recipe.model).need("vocabulary")
    tokenizer = load_tokenizer(recipe)
    added = {tokenizer.backend.token_to_id(token) for token in recipe.data.add_tokens}
    if smoke:  # Its random weights have a row for every token, and none is trained.
        return setup.replace(rows=tuple(sorted(added))), []
    generation = read_settings(recipe.model, recipe.revision, "generation_config.json") or {}
    stops = token_ids(*(part.get("eos_token_id") for part in (generation, config, text)))
    own = {*stops, *token_ids(*(part.get("bos_token_id") for part in (generation, config, text)))}
    is_chat_model = set(data.stop_tokens) <= set(stops)
    marks = {token for token in _marks(tokenizer, data) if token < size}
    likeness = {token: _EXACT_TWIN if is_chat_model or token in own else _TWIN for token in marks}
    fresh: set[int] | None = set()
    if marks - own:
        fresh = None
        with suppress(HubUnreachable):
            fresh = untrained_rows(
                WeightFiles(recipe.model, recipe.revision), size, likeness, {*data.stop_tokens, *added}, stops
            )
    doubtful = set() if is_chat_model or fresh is not None else marks - own  # Learning harms no row. Resetting would.
    first_added = load_tokenizer(recipe.changed("data", add_tokens=())).size if added else size
    fresh = (fresh or set()) | {token for token in added if first_added <= token < size}
    learnt = set(recipe.start.tokens)
    fresh -= learnt
    held = learnt if recipe.start.adapter and recipe.training.adapter else set()
    setup = setup.replace(
        vocabulary=max(
            tokenizer.size if data.highest_token >= size else 0, *(token + 1 for token in learnt if token >= size), 0
        ),
        rows=tuple(sorted(fresh | doubtful | {token for token in added | held if token < size})),
        fresh_rows=tuple(sorted(fresh)),
    )
    if setup.vocabulary and recipe.training.adapter:
        _check_growth(recipe, text, size)
    notes = list(_notes(recipe, setup, size, [tokenizer.backend.id_to_token(token) for token in setup.rows]))
    obeyed = token_ids(generation.get("eos_token_id")) or stops  # By whatever loads an adapter.
    obeyed = [token for token in obeyed if 0 <= token < min(size, tokenizer.size)]
    new_stops = tuple(token for token in data.stop_tokens if token not in obeyed)
    if new_stops and obeyed and recipe.training.adapter and not recipe.training.objective.compares:
        setup = setup.replace(closing_token=obeyed[0], new_stops=new_stops)
        new, known = (tokenizer.backend.id_to_token(token) for token in (new_stops[0], obeyed[0]))
        notes.append(f"{known} is trained after each example's last {new}, since the base stops only at that.")
    return setup, notes


def _marks(tokenizer: Any, data: DataInfo) -> Iterator[int]:
    """The data's tokens that mark something. Some tokenizers also add runs of spaces, or tags of HTML."""
    declared, templates = tokenizer.backend.get_added_tokens_decoder(), "".join(tokenizer.own_templates.values())
    for token in data.added_tokens:
        text = declared[token].content
        if text.strip() and (declared[token].special or text in templates or text in tokenizer.added):
            yield token


def _check_targets(recipe: Recipe, config: Mapping[str, Any]) -> None:
    """Only for a model with a formula. transformers renames some modules of the others as it loads them."""
    named = {target.rpartition(".")[2] for target in recipe.lora.targets if not names_tables([target])} - {"all-linear"}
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
    problem = f"The data has tokens beyond the {size:,} of {recipe.model}, so its embeddings must grow."
    if names_tables(recipe.lora.targets):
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
    if adapter and names and names_tables(recipe.lora.targets):
        yield f"The base has not learnt {some(names, 6)}. Their rows are left to lora.targets, and are not reset."
        return
    if setup.vocabulary:
        yield f"The model grows from {size:,} to {setup.vocabulary:,} tokens. The new rows are initialised and trained."
    if fresh := [name for token, name in zip(setup.rows, names, strict=True) if token in setup.fresh_rows]:
        yield f"The base never trained the rows of {some(fresh, 6)}. They are initialised afresh, and trained."
    if adapter and (others := [name for name in names if name not in fresh]):
        yield f"The rows of {some(others, 6)} are trained too."
    if adapter and (names or setup.vocabulary):
        yield "The adapter holds those rows. Servers that load only plain LoRA need `orch export --merge`."
