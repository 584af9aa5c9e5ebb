"""Chooses the variables that a worker gets from this computer, which are only the secrets that its job needs."""

import os
from collections.abc import Iterator

from orchestrator.files import hub
from orchestrator.messages.errors import InputError
from orchestrator.providers import wandb_login
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import missing_secrets, withheld_values
from orchestrator.runs.records.spec import RunSpec

HUB_TOKEN = "HF_TOKEN"


def worker_env(spec: RunSpec) -> dict[str, str]:
    """Returns the variables for a worker on another computer. Raises InputError if this process lacks one."""
    recipe = spec.recipe
    if problem := next(secret_problems(recipe), None):
        raise InputError(problem)
    env = _requested_variables(recipe) | withheld_values(recipe)
    models = filter(None, (spec, spec.teacher))
    if HUB_TOKEN not in env | recipe.env and (token := hub.token()) and any(map(_model_needs_token, models)):
        env[HUB_TOKEN] = token
    # A mirror's token goes with the mirror's address, or the machine would show it to the public hub.
    return env | (from_environment("HF_ENDPOINT") if HUB_TOKEN in env and "HF_ENDPOINT" not in recipe.env else {})


def secret_problems(recipe: Recipe) -> Iterator[str]:
    """Yields a message that says what to export, for each secret that the job needs and this process lacks."""
    available = _requested_variables(recipe) | recipe.env
    for name in recipe.secrets:
        if name not in available:
            yield f"The recipe's secret {name} is not set in this shell. Run `export {name}=...`."
    yield from missing_secrets(recipe)


def _requested_variables(recipe: Recipe) -> dict[str, str]:
    """Returns the variables that the recipe lists under `secrets`, and W&B's. A saved login can supply a token."""
    names = [name for name in recipe.secrets if name not in recipe.env and name != wandb_login.KEY]
    token = hub.token() if HUB_TOKEN in names else None
    return from_environment(*names) | wandb_login.variables(recipe) | ({HUB_TOKEN: token} if token else {})


def _model_needs_token(spec: RunSpec) -> bool:
    """Returns whether the worker downloads a gated or private model from the Hugging Face hub.

    Even a model that starts from random weights has its config.json on the hub, which may be gated.
    """
    model = spec.recipe.model
    if not model or "model" in spec.uploads or not hub.is_hub_id(model):
        return False
    needs_token = hub.needs_token(model, spec.recipe.revision)
    # If the hub does not tell, only a detached supervisor passes its token on. Its machine has a token only if the
    # launch found that the job needs one.
    return "ORCH_MACHINE" in os.environ if needs_token is None else needs_token


def from_environment(*names: str) -> dict[str, str]:
    """Returns those of the named environment variables that are set and not empty."""
    return {name: os.environ[name] for name in names if os.environ.get(name)}
