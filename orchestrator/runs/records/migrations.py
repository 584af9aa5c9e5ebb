"""All that is done to records of earlier versions as they are read, so that the rest of orch sees today's form.

A migration takes a record's JSON as a dictionary and fills in what its version did not store. Nothing is written back
until a run is resumed. A field that was only renamed needs no migration: `stored_as` keeps its key.

Two differences are behaviour and not data, so they are carried as flags to the code that acts on them:

- `ModelSetup.first_release` marks a run of the first release, which built some models and adapters differently.
- `RunSpec.derived` is None for a run from before version 0.3, whose unset settings had fixed defaults.
"""

import re
from typing import Any

from orchestrator.recipe.keys import value_of
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import parse_run_location
from orchestrator.runs.records.layout import ATTEMPT, DATA

Fields = dict[str, Any]

_FORMER_LEARNING_RATES = {"lora": 2e-4, "qlora": 2e-4, "full": 2e-5, "pretrain": 3e-4}
_FORMER_DPO_RATE_FACTOR = 1 / 40
_FORMERLY_FIXED_IN_SWEEPS = ("data.seq_len", "data.pack", "train.batch_size", "lora.experts")


def migrate_spec(fields: Fields) -> Fields:
    """Migrates the JSON of a run's spec, whose "recipe" has already been parsed into a Recipe."""
    if fields.get("derived") is None:
        fields = fields | {"recipe": with_former_defaults(fields["recipe"])}
    if "setup" not in fields:  # Only the first release stored none.
        fields = fields | {"setup": {"first_release": True}}
    # The first release did not note `--provider local` in the recipe, and later ones stored its sweeps' trials as such.
    if fields.get("local") and fields.get("options") and not fields["recipe"].compute.providers:
        fields = fields | {"recipe": fields["recipe"].changed("compute", providers=("local",))}
    if "job" not in fields and (job := _job_in(fields)):
        fields = fields | {"job": job}
    return fields


def migrate_offer(fields: Any) -> Any:
    """The first release stored no capabilities. It knew only this computer and clouds, which are the default."""
    if (
        isinstance(fields, dict)
        and fields.get("provider") == "local"
        and not fields.keys() & {"traits", "capabilities"}
    ):
        return fields | {"traits": {"billed": False, "owned": True, "remote": False}}
    return fields


def migrate_refusal(fields: Any) -> Any:
    """The first release stored no scope, and gave up a whole provider for a quota or bad credentials."""
    if isinstance(fields, dict) and fields.get("scope") is None and fields.get("kind") in ("quota", "credentials"):
        return fields | {"scope": {}}
    return fields


def migrate_event(fields: Any) -> Any:
    """Up to version 0.3.0, only the beginning of its text marked an event as a warning."""
    if isinstance(fields, dict) and isinstance(text := fields.get("text"), str) and text.startswith("Warning: "):
        return fields if fields.get("kind") else fields | {"kind": "warning", "text": text.removeprefix("Warning: ")}
    return fields


def with_former_defaults(recipe: Recipe) -> Recipe:
    """Returns the recipe with the fixed defaults of versions before 0.3 filled in.

    The warm-up stays unset, because the learning-rate schedule applies its former default by itself.
    """
    for key, value in _former_defaults(recipe).items():
        section, name = key.split(".")
        if getattr(getattr(recipe, section), name) is None:
            recipe = recipe.changed(section, **{name: value})
    return recipe


def former_sweep_sets(recipe: Recipe, stored: Recipe) -> list[str]:
    """Returns the `--set` values by which the user's recipe again means what a sweep from before 0.3 stored."""
    unset = [key for key in _FORMERLY_FIXED_IN_SWEEPS if value_of(recipe, key) is None]
    unset += [] if "dropout" in recipe.lora.model_fields_set else ["lora.dropout"]
    return [f"{key}={value}" for key in unset if (value := value_of(stored, key)) is not None]


def _former_defaults(recipe: Recipe) -> dict[str, Any]:
    if recipe.command or recipe.data is None:
        return {}
    training = recipe.training
    rate = _FORMER_LEARNING_RATES[training.name.split()[0]] * (
        _FORMER_DPO_RATE_FACTOR if recipe.objective == "dpo" else 1
    )
    defaults = {"data.seq_len": 2048, "data.pack": True, "train.batch_size": 8, "train.learning_rate": rate}
    adapter = {"lora.alpha": 2.0 * recipe.lora.rank, "lora.experts": False} if training.adapter else {}
    return defaults | adapter | ({} if recipe.train.steps else {"train.epochs": 1.0})


def store_address_in(recipe: Recipe) -> str | None:
    """Infers the store's address from the paths to a parent run's files, for a spec that has no `stored_at`."""
    if not (parent := parse_run_location(recipe.start.parent)):
        return None
    result_pattern = rf"(.+)/{re.escape(parent[0])}/attempts/{ATTEMPT.pattern}/output"
    places = (
        (result_pattern, recipe.start.adapter),
        (result_pattern, recipe.model),
        (rf"(.+)/{DATA}\w+/tokenizer", recipe.tokenizer),
    )
    return next((match[1] for pattern, place in places if (match := re.fullmatch(pattern, place or ""))), None)


def _job_in(fields: Fields) -> Fields | None:
    """Infers the job of a spec from version 0.3.0 or earlier, which stored no kind.

    Returns None for training and for a user's command, which `job_of` derives from the recipe.
    """
    if work := fields.get("preparation"):
        return {"kind": "prepare", "work": work}
    if run := fields.get("errand_of"):
        model = {"run": run, "run_uid": fields.get("errand_life"), "step": fields.get("errand_step")}
        is_evaluation = "trainers.evaluate" in (fields["recipe"].command or "")
        return {"kind": "evaluate" if is_evaluation else "serve", "model": model}
    return None
