"""Put orch's launch for each provider through SkyPilot's own code, and print what became of it as JSON.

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
from tests.providers.skypilot.providers import PROVIDERS, STOCK_CATALOGS, prepare_home

# What SkyPilot would look up at a provider while it fills its template in.
LOOKED_UP = {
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
    """Returns the provider's settings if the launch got as far as the provider, and how its failure was sorted."""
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
        reach = stack.enter_context(mock.patch("sky.provision.bootstrap_instances", side_effect=fail))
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
            said = failures.error_messages(raised, log.getvalue(), provision_log(machine.name))
    sorted_ = failures.classify_launch_failure(offer, said)
    settings = reach.call_args.args[3].provider_config if reach.called else None
    node = reach.call_args.args[3].node_config if reach.called else {}
    return {"settings": settings, "node": node, "kind": sorted_.kind, "message": str(sorted_), "machine": machine}


def sold_out(sky, name):
    """How a launch is sorted when its offer has left the catalog since the plan."""
    gone = [{"instance_type": "sold-out"}, {"region": "sold-out"}]
    if name == "verda":  # Its sample catalog has a second region, with another machine that has no spot price.
        gone += [{"region": "FIN-01"}, {"region": "FIN-01", "instance_type": "2A100.44V", "spot": True}]
    return [launch(sky, name, RuntimeError, **changes)["kind"] for changes in gone]


def keys_read(sky, name):
    """Those of the provider's settings that SkyPilot's query and delete read, with the helpers that they call."""
    module = getattr(sky.provision, "lambda_cloud" if name == "lambda" else name).instance
    todo, seen, keys = {"query_instances", "terminate_instances"}, set(), set()
    while todo - seen:
        seen.add(function := min(todo - seen))
        source = inspect.getsource(getattr(module, function))
        keys |= set(re.findall(r"provider_config(?:\[|\.get\()\s*'(\w+)'", source))
        todo |= {called for called in re.findall(r"\b(_\w+)\(", source) if inspect.isfunction(vars(module).get(called))}
    return keys


def lists_during_an_outage(machine, settings):
    try:
        return listing.list_nodes(machine.replace(handle={"name": "ours", "settings": listing.location_json(settings)}))
    except ProviderError:
        return None


def verdict(sky, name):
    terms, provider = CLOUDS[name].terms, PROVIDERS[name]
    asked = {"on-demand": {}, "spot": {"spot": True}, "multi_node": {"nodes": 2}, "images": {"image": "me/orch:1"}}
    asked = {what: how for what, how in asked.items() if getattr(terms, what, True)}
    tried = {what: launch(sky, name, lambda: RuntimeError("Something new."), **how) for what, how in asked.items()}
    settings = tried["on-demand"]["settings"] or {}
    errors = {kind: launch(sky, name, error) for kind, error in provider.errors.items()} | {
        "rejected": tried["on-demand"]
    }
    return {
        "refused": {what: each["message"] for what, each in tried.items() if each["settings"] is None},
        "sorted": {kind: [each["kind"], each["message"]] for kind, each in errors.items()},
        "dropped": sorted(keys_read(sky, name) & settings.keys() - json.loads(listing.location_json(settings)).keys()),
        "outage": lists_during_an_outage(tried["on-demand"]["machine"], settings),
        "sold_out": sold_out(sky, name) if name in (*STOCK_CATALOGS, "aws") else None,
        "image": tried["on-demand"]["node"].get("ImageId"),
    }


def main(names):
    def refuse(*_, **__):
        raise ConnectionRefusedError("This process opens no connection.")

    socket.socket.connect = socket.socket.connect_ex = socket.getaddrinfo = refuse
    prepare_home(Path.home())
    sky = sdk.load()

    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(sys.stderr):
        stack.enter_context(mock.patch("time.sleep"))
        for target, value in LOOKED_UP.items():
            stack.enter_context(mock.patch(target, return_value=value))
        verdicts = {name: verdict(sky, name) for name in names}
    print(json.dumps({"known": list(sky.utils.registry.CLOUD_REGISTRY), "verdicts": verdicts}))


if __name__ == "__main__":
    main(sys.argv[1:])
