"""Dry-runs a launch at each provider with orch's plugin, and prints the keys and identity that a machine would get."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

from orchestrator.providers.skypilot import cluster_edits, sdk, task
from orchestrator.providers.skypilot.clouds import CLOUDS
from tests.providers.skypilot import dry_launch

# SkyPilot would ask DigitalOcean's SDK for this path.
DIGITAL_OCEAN = {"sky.provision.do.utils.get_credentials_path": "~/.config/doctl/config.yaml"}
IDENTITY = {"serviceAccounts": [{"email": "ours"}]}


def plant_keys():
    """Creates every key file that SkyPilot would copy for any provider."""
    (Path.home() / ".config/doctl").mkdir(parents=True, exist_ok=True)
    (Path.home() / ".config/doctl/config.yaml").touch()
    for name in CLOUDS:
        with contextlib.suppress(Exception):
            for path in map(os.path.expanduser, sdk.cloud(name).get_credential_file_mounts().values()):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).touch()


def sent_to_machine(sky, plugin, name, *, edited):
    """Returns the files and the identity that a machine at the provider `name` would get.

    Unless `edited` is set, orch's edits name another cluster, as if someone else had launched this one.
    """
    real_task_config, mounts = task.task_config, {}

    def with_edits(machine, job, workdir):
        edits = task.edits_for(machine, job, IDENTITY if name == "gcp" else {})
        os.environ[cluster_edits.VARIABLE] = json.dumps(edits if edited else edits | {"cluster": "another"})
        return real_task_config(machine, job, workdir)

    def record(path):
        mounts["files"] = sorted(filter(None, sky.utils.yaml_utils.read_yaml(path)["file_mounts"]))

    with mock.patch.object(task, "task_config", with_edits), mock.patch.object(plugin, "_pack_file_mounts", record):
        node = dry_launch.launch(sky, name, RuntimeError)["node"]
    # This is SkyPilot's next step, which without orch's identity would ask Google for SkyPilot's own account.
    if name == "gcp":
        node |= sky.provision.gcp.config._configure_iam_role(mock.Mock(node_config=node), None, None)
    return mounts | {key: node.get(key) for key in ("serviceAccounts", "IamInstanceProfile")}


def main(names):
    with dry_launch.offline_skypilot(dry_launch.FAKE_LOOKUPS | DIGITAL_OCEAN) as sky:
        from sky.server import plugins

        from orchestrator.providers.skypilot import plugin

        plugins.load_plugins(plugins.ExtensionContext(plugins.PluginContext.EXECUTOR))
        plant_keys()
        results = {name: sent_to_machine(sky, plugin, name, edited=True) for name in names}
        results["someone else's"] = sent_to_machine(sky, plugin, "lambda", edited=False)
        results["supervisor"] = list(cluster_edits.key_files(["aws", "runpod", "verda"], supervisor=True))
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
