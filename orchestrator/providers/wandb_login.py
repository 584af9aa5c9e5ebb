"""Find this computer's Weights & Biases server, key and settings, where the `wandb` library would look for them.

A key belongs to one server, so the two always travel together. `wandb` itself need not be installed here.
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
    """Returns what a worker needs to report where this computer would. The recipe's `env` has the last word."""
    if not _is_used(recipe):
        return {}
    own = _settings(recipe)
    found = {name: value for name, value in own.items() if name not in recipe.env}
    if _is_offline(recipe, own) and KEY not in recipe.secrets:
        return found
    server = with_secrets(recipe.env.get(_SERVER, "")) or own.get(_SERVER, _PUBLIC_SERVER)
    is_shells_server = _host(own.get(_SERVER, server)) == _host(server)
    saved = (os.environ.get(KEY) if is_shells_server else None) or _key_in_netrc(_host(server))
    key = with_secrets(recipe.env[KEY]) if KEY in recipe.env else saved
    if key and key.startswith("local-") and _host(server) == _host(_PUBLIC_SERVER):
        raise InputError(
            f"{KEY} is the key of a private W&B server, and would go to the public service. "
            f"Run `export {_SERVER}=https://YOUR-SERVER`, then try again."
        )
    return found | ({KEY: key} if key and KEY not in recipe.env else {})


def overrides(recipe: Recipe) -> dict[str, str]:
    """Returns the same for a process that inherits this shell's key, which may be another server's."""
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
    """Variables override the project's file, which `wandb init` writes, and that overrides the user's file."""
    project = Path(os.environ.get("WANDB_DIR") or recipe.workdir or ".")
    user = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    parser = configparser.ConfigParser(interpolation=None)
    for folder in (Path(user), project / "wandb", project / ".wandb"):
        with suppress(configparser.Error, UnicodeError):  # wandb passes over such a file too.
            parser.read(folder / "settings", encoding="utf-8")
    names = {f"WANDB_{setting.upper()}": setting for setting in _SETTINGS}
    found = {name: os.environ.get(name) or parser.get("default", key, fallback="") for name, key in names.items()}
    return {name: value for name, value in found.items() if value}


def _host(url: str) -> str:
    try:
        return urlsplit(url).netloc
    except ValueError:
        raise InputError(f"{_SERVER} is not a URL. Set it like https://wandb.example.com.") from None


def _key_in_netrc(host: str) -> str | None:
    """The file's `default` entry does not count, since that is the password of some other service."""
    for name in filter(None, [os.environ.get("NETRC")]) if "NETRC" in os.environ else ("~/.netrc", "~/_netrc"):
        with suppress(OSError, netrc.NetrcParseError, UnicodeError):
            entry = netrc.netrc(os.path.expanduser(name)).hosts.get(host)
            return entry[2] if entry else None
    return None
