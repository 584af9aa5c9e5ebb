"""Writes the recipe that repeats a stored run."""

from pathlib import Path

import yaml

from orchestrator.defaults.training import with_adapters_as_begun
from orchestrator.messages.errors import InputError
from orchestrator.recipe.secrets import without_secrets
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.locate import find_store
from orchestrator.runs.repeat import recipe_to_repeat
from orchestrator.runs.status import read_status
from orchestrator.scaffold.files import write_recipe


def write_repeat(path: Path | None, run: str, store_url: str | None) -> list[Path]:
    """Writes the run's recipe with every setting that was derived or decided for it. Returns the files that are new."""
    status = read_status(find_store(store_url, run), run)
    status.spec.check_known()
    if status.spec.job.result is not ResultKind.MODEL or status.spec.smoke:
        raise InputError(f"{run} did not train a real model with the built-in trainer, so there is nothing to repeat.")
    if status.spec.recipe.train.has_auto_steps and not status.cooldown.descents:
        raise InputError(f"{run} has not yet decided its length. Repeat it once it has cooled down.")
    recipe = without_secrets(with_adapters_as_begun(recipe_to_repeat(status)))
    settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"name", "sweep"})
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    heading = f"# This repeats the run {run}, with all that was derived or decided for it, and without its limits.\n"
    return write_recipe(path or Path(f"{run}-repeat.yaml"), heading + text, {})
