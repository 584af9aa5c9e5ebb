"""The worker's own settings, which are variables of the machine or of the recipe's `env`."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.messages.errors import InputError
from orchestrator.recipe.secrets import with_secrets

_OWN = re.compile(r"WANDB_|ORCH_(ALLOW_CPU|SIGTERM_GRACE_S|MIN_\w+|\w+_METADATA_URL)$")


def adopt(recipe_env: Mapping[str, str]) -> None:
    """The rest of it is for the job only: its AWS keys, say, need not be the store's."""
    os.environ.update({name: with_secrets(value) for name, value in recipe_env.items() if _OWN.match(name)})


def number_setting(name: str, default: float) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(os.environ.get(name) or default)) < math.inf:
            return number
    raise InputError(f"{name} must be a plain number, like {default:g}, not {os.environ[name]!r:.40}.")
