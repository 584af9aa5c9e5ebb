"""The variables that a worker gets from this computer: only the secrets that its job needs."""

import os
from collections.abc import Iterator

from orchestrator.files import hub
from orchestrator.messages.errors import InputError
from orchestrator.providers import wandb_login
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import missing_secrets, withheld_values
from orchestrator.runs.records.spec import RunSpec

HUB_TOKEN = "HF_TOKEN"


def named_by(spec: RunSpec) -> dict[str, str]:
    """Returns the variables for a worker on another computer. Raises InputError if this process lacks one."""
    recipe = spec.recipe
    if problem := next(problems(recipe), None):
        raise InputError(problem)
    found = _asked_for(recipe) | withheld_values(recipe)
    if HUB_TOKEN not in found | recipe.env and (token := hub.token()) and _fetches_closed_model(spec):
        found[HUB_TOKEN] = token
    # A mirror's token goes with the mirror's address, or the machine would show it to the public hub.
    return found | (present("HF_ENDPOINT") if HUB_TOKEN in found and "HF_ENDPOINT" not in recipe.env else {})


def problems(recipe: Recipe) -> Iterator[str]:
    """Yields what to export, for each secret that the job needs and this process lacks."""
    found = _asked_for(recipe) | recipe.env
    for name in recipe.secrets:
        if name not in found:
            yield f"The recipe's secret {name} is not set in this shell. Run `export {name}=...`."
    yield from missing_secrets(recipe)


def _asked_for(recipe: Recipe) -> dict[str, str]:
    """Returns the variables under `secrets` and the tracker's. A saved login stands in for its variable."""
    names = [name for name in recipe.secrets if name not in recipe.env and name != wandb_login.KEY]
    token = hub.token() if HUB_TOKEN in names else None
    return present(*names) | wandb_login.variables(recipe) | ({HUB_TOKEN: token} if token else {})


def _fetches_closed_model(spec: RunSpec) -> bool:
    """Even a model that starts from random weights has its config.json on the hub, which may be gated."""
    model = spec.recipe.model
    if not model or "model" in spec.uploads or not hub.is_remote(model):
        return False
    is_closed = hub.needs_token(model, spec.recipe.revision)
    # A supervisor's rented machine has a token only if the launch found that the job needs it.
    return "ORCH_MACHINE" in os.environ if is_closed is None else is_closed


def present(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}
