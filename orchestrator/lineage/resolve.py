"""Rewrites a recipe whose `model` is a run or an adapter, so that it names a base and the weights to start from."""

import os
from contextlib import suppress

from orchestrator.files import hub
from orchestrator.lineage import adapters
from orchestrator.lineage.results import (
    RunResult,
    base_location,
    check_bucket_base_unchanged,
    check_local_base_unchanged,
    check_usable,
    find_result,
    location_of,
)
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import read_config
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.files import model_file, model_file_names, small_file_names
from orchestrator.models.support import text_settings
from orchestrator.recipe.schema import Lora, Recipe, Start
from orchestrator.recipe.values import RUN_PREFIX, parse_run_location
from orchestrator.runs.locate import DEFAULT_STORE, StoreName, store_url
from orchestrator.runs.status import read_status
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store


def resolve_recipe(recipe: Recipe, store: StoreName = None) -> Recipe:
    """Returns the recipe with a run or an adapter in `model` replaced by its base and a `start` section.

    A teacher is resolved likewise. Any other recipe is returned unchanged, and so is one that is resolved already.
    """
    if (teacher := recipe.teacher) and teacher.start == Start():
        recipe = recipe.with_teacher(resolve_recipe(teacher, store))
    if recipe.command or not recipe.model or recipe.start.parent:
        return recipe
    try:
        named = parse_run_location(recipe.model)
    except ValueError as error:
        raise InputError(f"model: {recipe.model:.100} is not run:NAME or run:NAME@STEP. It {error}.") from error
    if named:  # The named run must be in the new run's store, which is where the new run's machines look.
        source_store = open_store(store_url(store, recipe) or DEFAULT_STORE)
        return _from_run(recipe, source_store, _usable_result(source_store, *named))
    if recipe.start.adapter:
        return _from_adapter(recipe, recipe.start.adapter, None, base=recipe.model)
    is_adapter = False
    with suppress(OrchError):  # The launch's checks report what is wrong with a model that cannot be read.
        is_adapter = not builtin_config(recipe.model) and adapters.is_adapter(recipe.model, recipe.revision)
    return _from_adapter(recipe, recipe.model, recipe.revision, base=None) if is_adapter else recipe


def _usable_result(store: Store, run: str, step: int | None) -> RunResult:
    """Returns a result of the run that will still be stored when the new run's machine reads it."""
    state = read_status(store, run).state
    if step is None and state.verdict != "succeeded":
        raise InputError(
            f"{run} has not succeeded, so it has no result yet. Wait for it, or name one of its checkpoints, "
            f"like {RUN_PREFIX}{run}@{state.checkpoint_step}."
        )
    result = find_result(store, run, step)
    check_usable(store, result)
    return result


def _from_run(recipe: Recipe, store: Store, result: RunResult) -> Recipe:
    """Returns the recipe changed to start from another run's result."""
    from orchestrator.data.prepared import shards  # This is slow to import, and most plans do not need it.

    spec, parent_recipe = result.spec, result.spec.recipe
    assert spec.data
    if recipe.training.from_scratch or recipe.start != Start():
        raise InputError(f"model: {recipe.model} cannot go with `method: pretrain`, nor with `start`.")
    reference = f"{RUN_PREFIX}{spec.name}@{result.step}"
    location = location_of(store, result.folder) if result.folder else reference
    tokenizer = recipe.tokenizer or location_of(store, shards.prefix(spec.data.fingerprint) + shards.TOKENIZER_FOLDER)
    # The parent's weights were trained with its scaling, which its base's config lacks.
    context = max(recipe.extend_context or 0, parent_recipe.extend_context or 0) or None
    changes: dict[str, object] = {"tokenizer": tokenizer, "revision": None, "extend_context": context}
    if recipe.data and not recipe.data.max_image_pixels and (processor := spec.setup.image_processor):
        recipe = recipe.changed("data", max_image_pixels=processor.max_pixels)
    if result.folder and not parent_recipe.training.adapter:
        return recipe.model_copy(
            update=changes | {"model": location, "start": Start(parent=reference, parent_id=spec.run_uid)}
        )

    base = base_location(store, spec)
    check_local_base_unchanged(spec)
    check_bucket_base_unchanged(store, spec)
    base_vocabulary = Dimensions(text_settings(read_config(base, parent_recipe.revision)), base).need("vocabulary")
    changes |= {"model": base, "revision": parent_recipe.revision}
    if parent_recipe.training.adapter:
        # Tokens that had been added to the parent's base belong to that base, and not to the parent's adapter.
        grown_to = (
            max((base_vocabulary - 1, *parent_recipe.start.tokens)) + 1
            if parent_recipe.start.weights
            else base_vocabulary
        )
        tokens = (*spec.setup.rows, *range(grown_to, spec.setup.vocabulary))
        start = Start(
            adapter=location,
            weights=parent_recipe.start.weights,
            tokens=tokens,
            parent=reference,
            parent_id=spec.run_uid,
        )
        lora = parent_recipe.lora.as_first_released() if spec.setup.first_release else parent_recipe.lora
        # Left unset, `experts` would be derived again.
        lora = lora.model_copy(update={"experts": bool(lora.experts)})
        changes["lora"] = _lora_for(recipe, lora, str(recipe.model))
        recipe = _with_tower_of(parent_recipe, recipe)
    else:
        trained_tokens = {
            *parent_recipe.start.tokens,
            *spec.setup.rows,
            *spec.data.added_tokens,
            *range(base_vocabulary, spec.setup.vocabulary),
        }
        start = Start(weights=reference, tokens=tuple(sorted(trained_tokens)), parent=reference, parent_id=spec.run_uid)
    return recipe.model_copy(update=changes | {"start": start})


def _with_tower_of(parent: Recipe, recipe: Recipe) -> Recipe:
    """Returns the recipe with adapters on the vision tower exactly if the parent has them."""
    is_frozen = parent.train.freeze_vision_tower
    if not recipe.training.adapter:  # The parent's adapter is merged, and then any part may learn.
        return recipe
    if "freeze_vision_tower" in recipe.train.model_fields_set and recipe.train.freeze_vision_tower != is_frozen:
        raise InputError(
            f"This run trains on the adapter of {recipe.model}, whose train.freeze_vision_tower is {is_frozen}. Leave "
            "that key out, or start from a folder written by `orch export --merge`."
        )
    return recipe.changed("train", freeze_vision_tower=is_frozen)


def _from_adapter(recipe: Recipe, location: str, revision: str | None, base: str | None) -> Recipe:
    """Returns the recipe changed to start from a PEFT adapter. Without `base`, the adapter's own base is used."""
    if location.startswith(RUN_PREFIX) or recipe.training.from_scratch:
        raise InputError("start.adapter takes a PEFT folder, and not `method: pretrain`. Name a run in `model`.")
    adapter = adapters.read_adapter(location, revision)
    changes: dict[str, object] = {"lora": _lora_for(recipe, adapter.lora, location)}
    if base is None:
        if not adapter.base or (os.path.isabs(adapter.base) and not os.path.isdir(adapter.base)):
            raise InputError(
                f"The base of the adapter {location}, {adapter.base or 'unnamed'}, is not here. "
                "Give the base as `model`, and the adapter as start.adapter."
            )
        base_model = os.path.abspath(adapter.base) if os.path.isdir(adapter.base) else adapter.base
        changes |= {"model": base_model, "revision": adapter.revision}
    if hub.is_hub_id(location):  # An adapter on the hub is small, so it is downloaded here and uploaded with the run.
        paths = [
            model_file(location, revision, name) for name in small_file_names(model_file_names(location, revision))
        ]
        model_file(location, revision, adapters.WEIGHTS)
        location = str(next(filter(None, paths)).parent)
    if not recipe.tokenizer and "tokenizer.json" in model_file_names(location, None):
        changes["tokenizer"] = location
    return recipe.model_copy(update=changes | {"start": Start(adapter=location, tokens=adapter.tokens)})


def _lora_for(recipe: Recipe, adapter_lora: Lora, name: str) -> Lora:
    """Returns the LoRA settings for training an adapter further. The recipe may change only their dropout."""
    recipe_lora, given = recipe.lora, recipe.lora.model_fields_set if recipe.training.adapter else set()

    def setting(lora: Lora, key: str) -> object:
        return {"targets": sorted(lora.targets), "experts": bool(lora.experts)}.get(key, getattr(lora, key))

    if conflicts := [
        key for key in sorted(given - {"dropout"}) if setting(recipe_lora, key) != setting(adapter_lora, key)
    ]:
        raise InputError(
            f"This run trains on the adapter of {name}, "
            f"whose lora.{conflicts[0]} is {setting(adapter_lora, conflicts[0])}. Leave that key out. "
            "For an adapter of another shape, start from a folder written by `orch export --merge`."
        )
    return adapter_lora.model_copy(update={"dropout": recipe_lora.dropout}) if "dropout" in given else adapter_lora
