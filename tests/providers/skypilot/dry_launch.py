"""Dry-runs orch's launch at each provider through SkyPilot's own code, and prints the results as JSON.

All of `sky.launch` runs, in this process, up to the call that would reach the provider: the checks of the task and
its features, the optimizer, the cluster's template and the handling of errors. No connection can be opened.
"""

import contextlib
import importlib
import inspect
import io
import itertools
import json
import logging
import re
import socket
import sys
import traceback
from pathlib import Path
from unittest import mock

from orchestrator.providers.base import MachineJob, ProviderError
from orchestrator.providers.skypilot import failures, listing, sdk, task
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.providers.skypilot.listing import provision_log
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.spec import RunSpec
from tests.providers.skypilot.provider_samples import PROVIDERS, STOCK_CATALOGS, prepare_home

# These replies replace what SkyPilot would look up at a provider while it fills its template in.
FAKE_LOOKUPS = {
    "sky.backends.wheel_utils.build_sky_wheel": (Path.home() / "wheel", "hash"),
    "sky.backends.backend_utils._add_auth_to_cluster_config": None,
    "sky.backends.backend_utils.check_network_connection": None,
    "sky.backends.cloud_vm_ray_backend.CloudVmRayBackend.post_teardown_cleanup": None,
    "sky.provision.terminate_instances": None,
    "sky.clouds.AWS.get_image_root_device_name": "/dev/sda1",
    "sky.clouds.GCP.get_project_id": "project",
    "sky.clouds.Azure.get_project_id": "subscription",
    "sky.clouds.Azure.get_image_size": 30,
    "sky.adaptors.azure.get_subscription_id": "subscription",
    "sky.catalog.get_image_id_from_tag": "publisher:offer:sku:version",
    "sky.catalog.aws_catalog._get_az_mappings": None,
    "sky.clouds.utils.azure_utils.parse_shared_image_gallery_id": None,
    "sky.clouds.OCI._get_image_id": "image:ubuntu",
    "sky.adaptors.oci.get_identity_client": mock.MagicMock(),
    "sky.adaptors.oci.get_oci_config": {"tenancy": "tenancy", "key_file": "~/.oci/key.pem"},
    "sky.adaptors.nebius.get_tenant_id": "tenant",
    "sky.provision.nebius.utils.get_project_by_region": "project",
}


_numbers = itertools.count()


def launch(sky, name, error, *, spot=False, nodes=1, image=None, **changes):
    """Launches until the call to the provider, which raises `error()`.

    Returns the settings that reached the provider, or None for them if the launch failed sooner, and how orch
    classified the failure.
    """
    row = PROVIDERS[name].listing
    zone = row.zone if row.zone and (spot or name == "gcp") and name != "aws" else None
    offer = Offer(provider=name, region=row.region, zone=zone, instance_type=row.instance_type, gpu=row.gpu)
    offer = offer.replace(gpu_count=1, spot=spot, nodes=nodes, vcpus=row.vcpus).replace(**changes)
    machine = Machine(name=f"orch-aaaaaa-{next(_numbers):06d}", offer=offer, disk_gb=10, requested_at=0)
    spec = RunSpec(recipe=Recipe(name="run", compute={"image": image}), created_at=0, orch_version="0")
    job, log, cloud = MachineJob("s3://bucket", spec, "000001-a"), io.StringIO(), sdk.cloud(name)
    logging.getLogger("sky").handlers[:] = [handler := logging.StreamHandler(log)]
    handler.setLevel(logging.INFO)

    def fail(*_):
        raise error()

    with contextlib.ExitStack() as stack:
        provider_call = stack.enter_context(mock.patch("sky.provision.bootstrap_instances", side_effect=fail))
        stack.enter_context(mock.patch("sky.check.get_cached_enabled_clouds_or_refresh", return_value=[cloud]))
        for method, value in (("get_user_identities", [["user"]]), ("check_quota_available", True)):
            stack.enter_context(mock.patch.object(type(cloud), method, return_value=value))
        stack.enter_context(sky.skypilot_config.replace_skypilot_config_in_process(task.sky_settings(machine, job)))
        try:
            config = task.task_config(machine, job, Path.home() / "wheel")
            importlib.import_module("sky.execution").launch(
                sky.Task.from_yaml_config(config), cluster_name=machine.name
            )
        except Exception as raised:
            traceback.print_exc(limit=100)  # SkyPilot sets a limit of 0.
            messages = failures.error_messages(raised, log.getvalue(), provision_log(machine.name))
    failure = failures.classify_launch_failure(offer, messages)
    settings = provider_call.call_args.args[3].provider_config if provider_call.called else None
    node = provider_call.call_args.args[3].node_config if provider_call.called else {}
    return {"settings": settings, "node": node, "kind": failure.kind, "message": str(failure), "machine": machine}


def sold_out(sky, name):
    """Returns the kinds of failure that launches get when their offer has left the catalog since the plan."""
    gone = [{"instance_type": "sold-out"}, {"region": "sold-out"}]
    if name == "verda":  # Verda's sample catalog has a second region, whose machine has no spot price.
        gone += [{"region": "FIN-01"}, {"region": "FIN-01", "instance_type": "2A100.44V", "spot": True}]
    return [launch(sky, name, RuntimeError, **changes)["kind"] for changes in gone]


def keys_read(sky, name):
    """Returns the names of the provider's settings that SkyPilot's query and delete, or their helpers, read."""
    module = getattr(sky.provision, "lambda_cloud" if name == "lambda" else name).instance
    todo, seen, keys = {"query_instances", "terminate_instances"}, set(), set()
    while todo - seen:
        seen.add(function := min(todo - seen))
        source = inspect.getsource(getattr(module, function))
        keys |= set(re.findall(r"provider_config(?:\[|\.get\()\s*'(\w+)'", source))
        todo |= {called for called in re.findall(r"\b(_\w+)\(", source) if inspect.isfunction(vars(module).get(called))}
    return keys


def lists_during_an_outage(machine, settings):
    """Returns what a listing gives while the provider cannot be reached, or None if it raises, as it should."""
    try:
        return listing.list_nodes(machine.replace(handle={"name": "ours", "settings": listing.location_json(settings)}))
    except ProviderError:
        return None


def check_provider(sky, name):
    """Tries every kind of launch and error at one provider, and returns what test_every_provider.py checks."""
    terms, provider = CLOUDS[name].terms, PROVIDERS[name]
    variants = {"on-demand": {}, "spot": {"spot": True}, "multi_node": {"nodes": 2}, "images": {"image": "me/orch:1"}}
    variants = {variant: arguments for variant, arguments in variants.items() if getattr(terms, variant, True)}
    results = {
        variant: launch(sky, name, lambda: RuntimeError("Something new."), **arguments)
        for variant, arguments in variants.items()
    }
    settings = results["on-demand"]["settings"] or {}
    errors = {kind: launch(sky, name, error) for kind, error in provider.errors.items()} | {
        "rejected": results["on-demand"]
    }
    return {
        "refused": {variant: result["message"] for variant, result in results.items() if result["settings"] is None},
        "classified": {kind: [result["kind"], result["message"]] for kind, result in errors.items()},
        "dropped": sorted(keys_read(sky, name) & settings.keys() - json.loads(listing.location_json(settings)).keys()),
        "outage": lists_during_an_outage(results["on-demand"]["machine"], settings),
        "sold_out": sold_out(sky, name) if name in (*STOCK_CATALOGS, "aws") else None,
        "image": results["on-demand"]["node"].get("ImageId"),
    }


@contextlib.contextmanager
def offline_skypilot(lookups):
    """Yields SkyPilot in a process that can open no connection. `lookups` maps calls to their faked results."""

    def refuse(*_, **__):
        raise ConnectionRefusedError("This process opens no connection.")

    socket.socket.connect = socket.socket.connect_ex = socket.getaddrinfo = refuse
    prepare_home(Path.home())
    sky = sdk.load()

    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(sys.stderr):
        stack.enter_context(mock.patch("time.sleep"))
        for target, value in lookups.items():
            stack.enter_context(mock.patch(target, return_value=value))
        yield sky


def main(names):
    with offline_skypilot(FAKE_LOOKUPS) as sky:
        reports = {name: check_provider(sky, name) for name in names}
    print(json.dumps({"known": list(sky.utils.registry.CLOUD_REGISTRY), "reports": reports}))


if __name__ == "__main__":
    main(sys.argv[1:])
