"""Rewrite a recipe whose `model` is a run or an adapter into one that names a base, and what goes on top of it."""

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
from orchestrator.models.support import text_settings
from orchestrator.recipe.schema import Lora, Recipe, Start
from orchestrator.recipe.values import RUN_PREFIX, named_run
from orchestrator.runs.locate import DEFAULT_STORE, StoreName, store_url
from orchestrator.runs.status import read_status
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store


def resolved(recipe: Recipe, store: StoreName = None) -> Recipe:
    """Any other recipe stays as it is, and so does the result."""
    if recipe.command or not recipe.model or recipe.start.parent:
        return recipe
    try:
        named = named_run(recipe.model)
    except ValueError as error:
        raise InputError(f"model: {recipe.model:.100} is not run:NAME or run:NAME@STEP. It {error}.") from error
    if named:  # In the new run's store, where its machines look.
        opened = open_store(store_url(store, recipe) or DEFAULT_STORE)
        return _from_run(recipe, opened, _lasting_result(opened, *named))
    if recipe.start.adapter:
        return _from_adapter(recipe, recipe.start.adapter, None, base=recipe.model)
    is_adapter = False
    with suppress(OrchError):  # The checks of the model say what is wrong with it.
        is_adapter = not builtin_config(recipe.model) and adapters.is_adapter(recipe.model, recipe.revision)
    return _from_adapter(recipe, recipe.model, recipe.revision, base=None) if is_adapter else recipe


def _lasting_result(store: Store, run: str, step: int | None) -> RunResult:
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
    from orchestrator.data import shards  # Slow to import, and most plans do without.

    spec, theirs = result.spec, result.spec.recipe
    assert spec.data
    if recipe.training.from_scratch or recipe.start != Start():
        raise InputError(f"model: {recipe.model} cannot go with `method: pretrain`, nor with `start`.")
    reference = f"{RUN_PREFIX}{spec.name}@{result.step}"
    where = location_of(store, result.folder) if result.folder else reference
    tokenizer = recipe.tokenizer or location_of(store, shards.prefix(spec.data.fingerprint) + shards.TOKENIZER)
    changes: dict[str, object] = {"tokenizer": tokenizer, "revision": None}
    if result.folder and not theirs.training.adapter:
        return recipe.model_copy(
            update=changes | {"model": where, "start": Start(parent=reference, parent_id=spec.run_uid)}
        )

    base = base_location(store, spec)
    check_local_base_unchanged(spec)
    check_bucket_base_unchanged(store, spec)
    size = Dimensions(text_settings(read_config(base, theirs.revision)), base).need("vocabulary")
    changes |= {"model": base, "revision": theirs.revision}
    if theirs.training.adapter:
        # Tokens that its own base had grown by are that base's, and not its adapter's.
        grown_to = max((size - 1, *theirs.start.tokens)) + 1 if theirs.start.weights else size
        tokens = (*spec.setup.rows, *range(grown_to, spec.setup.vocabulary))
        start = Start(
            adapter=where, weights=theirs.start.weights, tokens=tokens, parent=reference, parent_id=spec.run_uid
        )
        lora = theirs.lora.as_first_released() if spec.setup.first_release else theirs.lora
        lora = lora.model_copy(update={"experts": bool(lora.experts)})  # Or it would be derived anew.
        changes["lora"] = _lora_for(recipe, lora, str(recipe.model))
    else:
        learnt = {*theirs.start.tokens, *spec.setup.rows, *spec.data.added_tokens, *range(size, spec.setup.vocabulary)}
        start = Start(weights=reference, tokens=tuple(sorted(learnt)), parent=reference, parent_id=spec.run_uid)
    return recipe.model_copy(update=changes | {"start": start})


def _from_adapter(recipe: Recipe, location: str, revision: str | None, base: str | None) -> Recipe:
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
        found = os.path.abspath(adapter.base) if os.path.isdir(adapter.base) else adapter.base
        changes |= {"model": found, "revision": adapter.revision}
    if hub.is_remote(location):  # It is small, and goes to the machine with the run.
        paths = [
            hub.model_file(location, revision, name) for name in hub.small_files(hub.file_names(location, revision))
        ]
        hub.model_file(location, revision, adapters.WEIGHTS)
        location = str(next(filter(None, paths)).parent)
    if not recipe.tokenizer and "tokenizer.json" in hub.file_names(location, None):
        changes["tokenizer"] = location
    return recipe.model_copy(update=changes | {"start": Start(adapter=location, tokens=adapter.tokens)})


def _lora_for(recipe: Recipe, theirs: Lora, name: str) -> Lora:
    """An adapter that is trained on keeps its shape. Only its dropout is free."""
    own, given = recipe.lora, recipe.lora.model_fields_set if recipe.training.adapter else set()

    def shape(lora: Lora, key: str) -> object:
        return {"targets": sorted(lora.targets), "experts": bool(lora.experts)}.get(key, getattr(lora, key))

    if other := [key for key in sorted(given - {"dropout"}) if shape(own, key) != shape(theirs, key)]:
        raise InputError(
            f"This run trains on the adapter of {name}, whose lora.{other[0]} is {shape(theirs, other[0])}. Leave "
            "that key out. For an adapter of another shape, start from a folder written by `orch export --merge`."
        )
    return theirs.model_copy(update={"dropout": own.dropout}) if "dropout" in given else theirs
