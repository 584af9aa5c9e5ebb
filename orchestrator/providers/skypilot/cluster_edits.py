"""Defines the changes to a cluster's config for which SkyPilot has no setting.

orch passes them to SkyPilot's server in an environment variable, and plugin.py applies them there.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.clouds import CLOUDS, NEBIUS_TOKEN, gets_key_files

VARIABLE = "SKYPILOT_ORCH_EDITS"  # SkyPilot hands variables with its prefix to the process that serves a request.
_RUNTIME_FILES = (".sky/sky_ray.yml", ".sky/wheels")


class Edits(TypedDict):
    """The changes to make to one cluster's config."""

    cluster: str  # This is the cluster's name at the provider.
    key_paths: list[str]  # The cluster gets only these key files, which come from `key_files`.
    node_config: dict[str, Any]  # This is merged into the config of each node type.
    setup_commands: list[str]  # Each node runs these after SkyPilot's own set-up commands, and before Ray starts.


def key_files(providers: Iterable[str], *, supervisor: bool) -> Iterator[str]:
    """Yields the user's key files that a worker at one provider, or a supervisor that rents at several, must have."""
    for name in providers:
        if name in CLOUDS and gets_key_files(name, supervisor=supervisor):
            # SkyPilot counts AWS's files among Nebius's, if they have a profile for Nebius's buckets.
            excluded = [NEBIUS_TOKEN, *(path for other in CLOUDS.keys() - {name} for path in CLOUDS[other].key_paths)]
            for path in map(_from_home, sdk.cloud(name).get_credential_file_mounts()):
                if not any(path.is_relative_to(excluded_path) for excluded_path in excluded):
                    yield str(path)


def apply(config: dict[str, Any], edits: Edits) -> dict[str, Any]:
    """Returns the cluster's config with the edits made, and with only the file mounts that the machine needs.

    SkyPilot would otherwise copy every cloud's keys, the Hugging Face token, and the SSH key to the user's other
    machines.
    """
    needed_paths = (*_RUNTIME_FILES, *edits["key_paths"])
    mounts = {
        str("~" / _from_home(target)): source
        for target, source in config.get("file_mounts", {}).items()
        if any(_from_home(target).is_relative_to(path) for path in needed_paths)
    }
    node_types = {name: {"node_config": edits["node_config"]} for name in config["available_node_types"]}
    changes = {
        "available_node_types": node_types,
        "setup_commands": [*config.get("setup_commands", ()), *edits["setup_commands"]],
    }
    return _deep_merge(config, changes) | {"file_mounts": mounts}


def _from_home(target: str) -> Path:
    """Returns a mount's path relative to the home folder. For some clouds SkyPilot gives this computer's full path."""
    return Path(target.removeprefix("~/").removeprefix(f"{Path.home()}/"))


def _deep_merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _deep_merge(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


@functools.cache
def plugin_version() -> str:
    """Returns a hash of the code that the plugin may run, so that an upgraded orch notices an outdated server."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
