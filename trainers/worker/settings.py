"""Reads the worker's own settings, which are environment variables of the machine or of the recipe's `env`."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.messages.errors import InputError
from orchestrator.recipe.secrets import with_secrets

_WORKER_VARIABLE = re.compile(r"WANDB_|ORCH_(ALLOW_CPU|SIGTERM_GRACE_S|MIN_\w+|\w+_METADATA_URL)$")


def adopt_recipe_settings(recipe_env: Mapping[str, str]) -> None:
    """Copies the variables that configure the worker from the recipe's `env` into this process's environment.

    The other variables are only for the job: its AWS keys, for example, need not be the store's.
    """
    os.environ.update({name: with_secrets(value) for name, value in recipe_env.items() if _WORKER_VARIABLE.match(name)})


def number_setting(name: str, default: float) -> float:
    """Returns the non-negative number in an environment variable, or `default` if the variable is not set."""
    with suppress(ValueError):
        if 0 <= (number := float(os.environ.get(name) or default)) < math.inf:
            return number
    raise InputError(f"{name} must be a plain number, like {default:g}, not {os.environ[name]!r:.40}.")
