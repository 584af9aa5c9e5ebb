"""Dry-runs launches of clusters and spot machines in SkyPilot, and prints what would reach the provider as JSON.

No connection can be opened. The arguments are the offers, each as JSON.
"""

import contextlib
import csv
import json
import socket
import sys
from pathlib import Path
from unittest import mock

from orchestrator.providers.skypilot import sdk
from tests.providers.skypilot import dry_launch
from tests.providers.skypilot.provider_samples import prepare_home


def add_to_catalog(offer):
    path = Path.home() / ".sky/catalogs/v8" / offer["provider"] / "vms.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))
    row = rows[0] | {"InstanceType": offer["instance_type"], "Region": offer["region"]}
    gpus = {"AcceleratorName": offer["gpu"], "AcceleratorCount": offer["gpu_count"]}
    # GCP lists GPUs apart from their hosts.
    added = [row, row | gpus | {"InstanceType": ""}] if offer["provider"] == "gcp" else [row | gpus]
    with path.open("a") as file:
        csv.DictWriter(file, list(row), lineterminator="\n").writerows(added)


def main(offers):
    def refuse(*_, **__):
        raise ConnectionRefusedError("This process opens no connection.")

    socket.socket.connect = socket.socket.connect_ex = socket.getaddrinfo = refuse
    prepare_home(Path.home())
    for offer in offers:
        add_to_catalog(offer)
    sky, results = sdk.load(), []
    ec2 = mock.Mock()
    ec2.describe_instance_types.return_value = {
        "InstanceTypes": [{"NetworkInfo": {"EfaInfo": {"MaximumEfaInterfaces": 32}}}]
    }
    looked_up = {"sky.adaptors.aws.client": ec2, "sky.clouds.aws._get_efa_image_id": "ami-efa", "time.sleep": None}
    looked_up |= {"sky.clouds.GCP.get_image_size": 30}
    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(sys.stderr):
        for target, value in (dry_launch.FAKE_LOOKUPS | looked_up).items():
            stack.enter_context(mock.patch(target, return_value=value))
        for offer in offers:
            result = dry_launch.launch(sky, offer.pop("provider"), RuntimeError, **offer)
            results.append({key: result[key] for key in ("settings", "node", "message")})
    print(json.dumps(results, default=str))


if __name__ == "__main__":
    main([json.loads(argument) for argument in sys.argv[1:]])
