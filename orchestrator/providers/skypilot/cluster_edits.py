"""Changes to SkyPilot's config of a cluster, for which it has no setting. orch's plugin makes them in its server."""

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
    cluster: str  # Its name at the provider.
    key_paths: list[str]  # The only key files that it gets, as `key_files` gives them.
    node_config: dict[str, Any]


def key_files(providers: Iterable[str], *, supervisor: bool) -> Iterator[str]:
    """Yields the user's key files that a worker at one provider, or a supervisor that rents at several, must have."""
    for name in providers:
        if name in CLOUDS and gets_key_files(name, supervisor=supervisor):
            # SkyPilot counts AWS's files among Nebius's, if they have a profile for Nebius's buckets.
            foreign = [NEBIUS_TOKEN, *(path for other in CLOUDS.keys() - {name} for path in CLOUDS[other].key_paths)]
            for path in map(_from_home, sdk.cloud(name).get_credential_file_mounts()):
                if not any(path.is_relative_to(each) for each in foreign):
                    yield str(path)


def apply(config: dict[str, Any], edits: Edits) -> dict[str, Any]:
    """SkyPilot would copy every provider's keys, the Hugging Face token and the key to the user's other machines."""
    wanted = (*_RUNTIME_FILES, *edits["key_paths"])
    mounts = {
        str("~" / _from_home(target)): source
        for target, source in config.get("file_mounts", {}).items()
        if any(_from_home(target).is_relative_to(each) for each in wanted)
    }
    node_types = {name: {"node_config": edits["node_config"]} for name in config["available_node_types"]}
    return merged(config, {"available_node_types": node_types}) | {"file_mounts": mounts}


def _from_home(target: str) -> Path:
    """For some providers SkyPilot names the path that the file has on this computer."""
    return Path(target.removeprefix("~/").removeprefix(f"{Path.home()}/"))


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


@functools.cache
def plugin_version() -> str:
    """Changes with any of the code that the plugin runs, so that an upgraded orch notices a server from before."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
