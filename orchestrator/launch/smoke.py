"""`--smoke`: shrinks a recipe so that the whole pipeline runs in about a minute on this computer."""

import json
import secrets

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.files import model_file
from orchestrator.recipe.schema import Checkpoint, Limits, Notify, Recipe, Start
from orchestrator.system.cache import cache_dir

KILL_AFTER_STEP = 3
_STEPS = 6
_MAX_SEQ_LEN = 512
_MAX_BATCH = 4
_MAX_ROWS = 256
_MAX_NEW_TOKENS = 16
_MAX_IMAGE_PIXELS = 128 * 128
SUBSTITUTION_ADVICE = (
    "A smoke test needs the recipe's tokenizer and data. To go on without them, substitute others:\n"
    "  --set tokenizer=HuggingFaceTB/SmolLM2-135M    any hub id or folder\n"
    "  --set data.path=FILE                          with data.prompt and data.completion if its columns differ"
)


def smoke_name(recipe: Recipe) -> str:
    """Returns a unique name, so that the real run's name stays free and the smoke test can be repeated."""
    return f"{recipe.name[:60]}-smoke-{secrets.token_hex(2)}"


def shrink_recipe(recipe: Recipe) -> Recipe:
    """Returns the recipe with a few steps and rows, and without its limits, secrets, trackers and notifications."""
    if recipe.data is None or recipe.command:
        raise InputError("--smoke cannot shrink a command of your own. Try it with --provider local.")
    seq_len = recipe.data.seq_len and min(recipe.data.seq_len, _MAX_SEQ_LEN)
    max_rows = min(recipe.data.max_rows or _MAX_ROWS, _MAX_ROWS)
    unset: dict[str, object] = {"cooldown": ()} | dict.fromkeys(
        ("epochs", "tokens", "warmup_steps", "warmup_ratio", "early_stop", "micro_batch_size", "precision")
    )
    unset["context_parallel"] = None  # The shrunken model has too few heads to share out.
    batch_size = recipe.train.batch_size and min(recipe.train.batch_size, _MAX_BATCH)
    recipe = recipe.changed("data", seq_len=seq_len, max_rows=max_rows, max_image_pixels=_MAX_IMAGE_PIXELS)
    recipe = recipe.changed("train", steps=_STEPS, batch_size=batch_size, attention="auto", compile=False, **unset)
    if recipe.training.objective.samples_answers:  # Random weights end no answer, and get few rewards.
        recipe = recipe.changed(recipe.objective, max_new_tokens=min(recipe.new_tokens, _MAX_NEW_TOKENS))
        recipe = recipe.changed("train", sampler="transformers", batch_size=min(batch_size or _MAX_BATCH, _MAX_BATCH))
    if recipe.training.objective.has_reward:
        recipe = recipe.changed("grpo", samples=min(recipe.samples, _MAX_BATCH), min_varied_share=0.0)
    changes = {
        # This also drops the real run's store, so only --store can name a bucket.
        "checkpoint": Checkpoint(every_steps=2),
        "limits": Limits(),
        "notify": Notify(),
        "secrets": (),
        "trackers": (),
        "start": Start(parent=recipe.start.parent),  # The starting weights would not fit the shrunken model.
    }
    return recipe.model_copy(update=changes | _offline_model(recipe))


def _offline_model(recipe: Recipe) -> dict[str, str | None]:
    """Returns recipe changes that point to orch's built-in config of the model, if the hub does not give its config.

    A smoke test needs only the architecture, so it also works for a gated model that orch knows.
    """
    model = recipe.model or ""
    config = builtin_config(model)
    if config is None:
        return {}
    try:
        model_file(model, recipe.revision, "config.json")
    except OrchError:
        folder = cache_dir("architectures") / model.replace("/", "--")
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return {"model": str(folder), "revision": None, "tokenizer": recipe.tokenizer or model}
    return {}
