"""Tests the fast network, the disk and the cap on a spot price, as SkyPilot's own classes and templates take them."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest
from botocore.validate import validate_parameters

from orchestrator.pricing import disks
from orchestrator.providers.skypilot import cluster_edits, machine_options, sdk
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from tests.providers.skypilot.provider_samples import PROVIDERS

pytestmark = pytest.mark.slow


def offer(provider, instance_type, gpu="H100", gpu_count=8, nodes=2, **more):
    fields = {"provider": provider, "instance_type": instance_type, "gpu": gpu, "gpu_count": gpu_count}
    return fields | {"nodes": nodes, "region": PROVIDERS[provider].listing.region} | more


OFFERS = {
    "aws": offer("aws", "p5.48xlarge"),
    "aws alone": offer("aws", "p5.48xlarge", nodes=1),
    "aws spot": offer("aws", "g6e.2xlarge", "L40S", 1, spot=True, usd_per_hour=0.8),
    "gcp": offer("gcp", "a3-highgpu-8g"),
    "gcp a2": offer("gcp", "a2-highgpu-8g", "A100"),
    "nebius": offer("nebius", "gpu-h100-sxm_8gpu-128vcpu-1600gb", region="eu-north1"),
    "nebius small": offer("nebius", "gpu-h100-sxm_1gpu-16vcpu-200gb", gpu_count=1, region="eu-north1"),
    "lambda": offer("lambda", "gpu_8x_h100_sxm5"),
    "azure": offer("azure", "Standard_ND96isr_H100_v5"),
}


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    """Returns what would reach the provider for each of OFFERS, from a dry run of its launch."""
    command = [sys.executable, "-m", "tests.providers.skypilot.dry_launch_options", *map(json.dumps, OFFERS.values())]
    env = {name: value for name, value in os.environ.items() if not name.endswith("_FILE")}
    env["HOME"] = str(tmp_path_factory.mktemp("home"))
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-600:]
    return dict(zip(OFFERS, json.loads(result.stdout), strict=True))


def test_a_cluster_gets_the_fast_network_wherever_skypilot_has_one(ordered):
    assert {name: order["message"] for name, order in ordered.items() if order["settings"] is None} == {}
    assert [ordered[name]["settings"]["max_efa_interfaces"] for name in ("aws", "aws alone", "aws spot")] == [32, 0, 0]
    assert [ordered[name]["settings"]["network_tier"] for name in ("gcp", "gcp a2")] == ["best", "standard"]
    assert ["BEST" in str(ordered[name]["node"]["network_tier"]) for name in ("nebius", "nebius small")] == [
        True,
        False,
    ]


def test_the_tables_of_fast_networks_agree_with_skypilots():
    sdk.load()
    aws, gcp, nebius = map(
        importlib.import_module, ("sky.clouds.aws", "sky.provision.gcp.constants", "sky.provision.nebius.constants")
    )
    assert all(map(aws._is_efa_instance_type, machine_options._AWS_GBIT_S))
    assert machine_options._GCP_GBIT_S.keys() == set(gcp.GPU_DIRECT_TCPX_INSTANCE_TYPES)
    assert nebius.INFINIBAND_FABRIC_MAPPING.keys() == machine_options._NEBIUS_FABRICS


def test_each_spot_node_at_aws_is_capped_a_quarter_above_its_price(ordered):
    machine = Machine(name="m", offer=Offer(**OFFERS["aws spot"]), requested_at=0)
    config = {"available_node_types": {"head": {"node_config": ordered["aws spot"]["node"]}}}
    edits = {"cluster": "m", "key_paths": [], "node_config": machine_options.node_config(machine), "setup_commands": []}
    edited = cluster_edits.apply(config, edits)
    market = edited["available_node_types"]["head"]["node_config"]["InstanceMarketOptions"]
    assert (market["MarketType"], float(market["SpotOptions"]["MaxPrice"])) == ("spot", 0.5)
    create = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
    validate_parameters({"MinCount": 2, "MaxCount": 2, "InstanceMarketOptions": market}, create.input_shape)
    assert machine_options.node_config(machine.replace(offer=Offer(**OFFERS["aws"]))) == {}


@pytest.mark.parametrize(("kind", "nodes", "newer"), [("p6-b200", 2, True), ("p6-b200", 1, False), ("p5", 2, False)])
def test_only_blackwell_clusters_replace_skypilots_image(kind, nodes, newer):
    machine = Machine(name="m", offer=Offer(**offer("aws", f"{kind}.48xlarge", nodes=nodes)), requested_at=0)
    assert ("ImageId" in machine_options.node_config(machine)) == newer


def test_the_disk_that_is_priced_is_the_one_that_skypilot_orders(ordered):
    (device,) = ordered["aws alone"]["node"]["BlockDeviceMappings"]
    ebs = device["Ebs"]
    monthly_usd = 0.08 * ebs["VolumeSize"] + 0.005 * (ebs["Iops"] - 3000) + 0.04 * (ebs["Throughput"] - 125)
    priced = disks.with_disk(Offer(**OFFERS["aws alone"]), 0, None)
    assert (ebs["VolumeType"], priced.disk_usd_per_hour) == ("gp3", pytest.approx(monthly_usd / 730))
