"""Defines orch's plugin for SkyPilot's local server, which imports this module.

The plugin applies cluster_edits.py and overrides.py in the server. It leaves clusters that are not orch's alone.
"""

import json
import os
from typing import Any

from sky.backends import backend_utils
from sky.provision.gcp import config as gcp_config
from sky.server.plugins import BasePlugin
from sky.utils import yaml_utils

from orchestrator.providers.skypilot import cluster_edits, overrides

# These are SkyPilot's original functions, which the plugin wraps.
_pack_file_mounts, _configure_gcp_account = backend_utils._optimize_file_mounts, gcp_config._configure_iam_role


class OrchPlugin(BasePlugin):  # type: ignore[misc]
    name = "orch"
    version = cluster_edits.plugin_version()

    def install(self, extension_context: object) -> None:
        backend_utils._optimize_file_mounts = _edit_and_pack
        gcp_config._configure_iam_role = _keep_gcp_account
        overrides.install()


def _edit_and_pack(path: str) -> None:
    """Applies orch's edits to the cluster config at `path`, and then lets SkyPilot pack its file mounts.

    Packing is SkyPilot's last step with the config, and the first step that copies a key file.
    """
    config, edits = yaml_utils.read_yaml(path), json.loads(os.environ.get(cluster_edits.VARIABLE, "null"))
    if edits and config["cluster_name"] == edits["cluster"]:
        yaml_utils.dump_yaml(path, cluster_edits.apply(config, edits))
    _pack_file_mounts(path)


def _keep_gcp_account(config: Any, *clients: object) -> Any:
    """Keeps the service account that orch chose. SkyPilot would put in its own, which administers the whole project."""
    return {} if "serviceAccounts" in config.node_config else _configure_gcp_account(config, *clients)
