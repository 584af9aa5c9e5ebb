"""Finds this computer's Weights & Biases server, key and settings, where the `wandb` library would look for them.

A key belongs to one server, so the two are always sent together. `wandb` itself need not be installed here.
"""

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import with_secrets

KEY, _SERVER, _MODE = "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE"
_PUBLIC_SERVER = "https://api.wandb.ai"
_SETTINGS = ("base_url", "entity", "project", "mode", "organization", "tags", "notes", "job_type", "run_group")
_OFFLINE_MODES = ("offline", "dryrun", "disabled")


def variables(recipe: Recipe) -> dict[str, str]:
    """Returns the variables with which a worker reports where this computer would.

    The recipe's `env` overrides them.
    """
    if not _is_used(recipe):
        return {}
    settings = _settings(recipe)
    env = {name: value for name, value in settings.items() if name not in recipe.env}
    if _is_offline(recipe, settings) and KEY not in recipe.secrets:
        return env
    server = with_secrets(recipe.env.get(_SERVER, "")) or settings.get(_SERVER, _PUBLIC_SERVER)
    is_same_server = _host(settings.get(_SERVER, server)) == _host(server)
    saved_key = (os.environ.get(KEY) if is_same_server else None) or _key_in_netrc(_host(server))
    key = with_secrets(recipe.env[KEY]) if KEY in recipe.env else saved_key
    if key and key.startswith("local-") and _host(server) == _host(_PUBLIC_SERVER):
        raise InputError(
            f"{KEY} is the key of a private W&B server, and would go to the public service. "
            f"Run `export {_SERVER}=https://YOUR-SERVER`, then try again."
        )
    return env | ({KEY: key} if key and KEY not in recipe.env else {})


def overrides(recipe: Recipe) -> dict[str, str]:
    """Returns `variables` for a process that inherits this shell's environment.

    The inherited key is blanked unless it is chosen, since it may belong to another server.
    """
    return {KEY: ""} | variables(recipe) if _is_used(recipe) else {}


def missing_login(recipe: Recipe) -> str | None:
    """Returns a warning if the tracker will stay offline, though nobody asked for that."""
    if "wandb" not in recipe.trackers or KEY in recipe.env | variables(recipe):
        return None
    if _is_offline(recipe, _settings(recipe)):
        return None
    return f"This computer has no key for the W&B server, so W&B stays offline. Run `wandb login`, or set {KEY}."


def _is_used(recipe: Recipe) -> bool:
    return "wandb" in recipe.trackers or KEY in (*recipe.secrets, *recipe.env)


def _is_offline(recipe: Recipe, settings: dict[str, str]) -> bool:
    return (settings | recipe.env).get(_MODE) in _OFFLINE_MODES


def _settings(recipe: Recipe) -> dict[str, str]:
    """Returns W&B's settings, by the names of their environment variables.

    The environment overrides the project's file, which `wandb init` writes, and that overrides the user's file.
    """
    project = Path(os.environ.get("WANDB_DIR") or recipe.workdir or ".")
    user = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    parser = configparser.ConfigParser(interpolation=None)
    for folder in (Path(user), project / "wandb", project / ".wandb"):
        with suppress(configparser.Error, UnicodeError):  # wandb ignores a malformed file too.
            parser.read(folder / "settings", encoding="utf-8")
    names = {f"WANDB_{setting.upper()}": setting for setting in _SETTINGS}
    values = {name: os.environ.get(name) or parser.get("default", key, fallback="") for name, key in names.items()}
    return {name: value for name, value in values.items() if value}


def _host(url: str) -> str:
    try:
        return urlsplit(url).netloc
    except ValueError:
        raise InputError(f"{_SERVER} is not a URL. Set it like https://wandb.example.com.") from None


def _key_in_netrc(host: str) -> str | None:
    """Returns the host's password in the netrc file.

    A `default` entry is ignored, as it is meant for other services.
    """
    for name in filter(None, [os.environ.get("NETRC")]) if "NETRC" in os.environ else ("~/.netrc", "~/_netrc"):
        with suppress(OSError, netrc.NetrcParseError, UnicodeError):
            entry = netrc.netrc(os.path.expanduser(name)).hosts.get(host)
            return entry[2] if entry else None
    return None
