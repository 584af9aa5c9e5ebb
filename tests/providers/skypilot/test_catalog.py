"""Tests how SkyPilot's catalog files become offers, for jobs and for supervisors."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.availability import in_stock
from orchestrator.providers.skypilot.catalog import list_offers, shortlist, supervisor_machines

HEADER = "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,AvailabilityZone"
AWS = [
    "g6e.xlarge,L40S,1.0,4,32,x,1.86,0.60,us-east-1,use1-az1",
    "g6e.xlarge,L40S,1.0,4,32,x,1.86,1.40,us-east-1,use1-az2",
    "g6f.large,L4,0.125,2,8,x,0.20,0.10,us-east-1,use1-az1",
    "p5.48xlarge,H100,8,192,2048,x,,,us-east-1,use1-az1",
    "m6i.large,,,2,8,,0.096,0.03,us-east-1,use1-az1",
    "m7g.large,,,2,8,,0.08,0.03,us-east-1,use1-az1",
    "t3.micro,,,2,1,,0.01,0.003,us-east-1,use1-az1",
]


@pytest.fixture
def write_catalog(home):
    """Returns a function that writes a provider's catalog, which may be made to look `age_days` old."""

    def write_catalog(provider, rows, age_days=None):
        folder = home / ".sky/catalogs/v8"
        (folder / provider).mkdir(parents=True)
        (folder / provider / "vms.csv").write_text("\n".join([HEADER, *rows]))
        if age_days:
            checksum = folder / ".meta" / provider / "vms.csv.md5"
            checksum.parent.mkdir(parents=True)
            checksum.touch()
            os.utime(checksum, (time.time() - age_days * 86400,) * 2)

    return write_catalog


def test_spot_is_offered_by_zone_and_on_demand_by_region(write_catalog):
    write_catalog("aws", AWS)
    catalog = list_offers(["aws"])
    assert [(offer.gpu, offer.zone, offer.spot, offer.usd_per_hour) for offer in catalog.offers] == [
        ("L40S", None, False, 1.86),
        ("L40S", "use1-az1", True, 0.6),
        ("L40S", "use1-az2", True, 1.4),
    ]
    assert not catalog.problems


def test_a_spot_price_of_zero_means_none_and_norway_stays_a_region(write_catalog):
    write_catalog("vast", ["1x-RTX_4090,RTX4090,1,32,64,x,0.4,0.00,NO,"])
    (offer,) = list_offers(["vast"]).offers
    assert (offer.region, offer.spot) == ("NO", False)


def test_stale_missing_and_damaged_catalogs_are_reported_and_the_rest_is_used(write_catalog):
    write_catalog("aws", AWS, age_days=3)
    write_catalog("runpod", ["1x_L4,L4,1,4,16,x,cheap,,US,US-1"])
    catalog = list_offers(["aws", "lambda", "runpod"])
    assert len(catalog.offers) == 3
    stale, missing, damaged = catalog.problems
    assert "aws are 3 days old" in stale
    assert "lambda could not be downloaded" in missing
    assert "cannot be read" in damaged


def test_a_mistyped_provider_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean runpod"):
        list_offers(["runpd"])


def test_a_supervisor_gets_the_cheapest_on_demand_machine_that_can_run_it(write_catalog):
    write_catalog("aws", AWS)
    write_catalog("lambda", ["gpu_1x_a10,A10,1,30,200,x,0.75,,us-east-1,"])
    offers = shortlist(supervisor_machines(["aws", "lambda"]))
    assert [offer.instance_type for offer in offers] == ["m6i.large", "gpu_1x_a10", "g6e.xlarge"]


def test_a_supervisor_falls_back_to_a_gpu_and_asks_lambda_only_for_what_it_has(write_catalog, monkeypatch):
    regions = [f"region-{number}" for number in range(9)]
    kinds = ("cpu_4x_general,,,4,16,,0.2", "gpu_1x_a10,A10,1,30,200,x,0.75")
    write_catalog("lambda", [f"{kind},,{region}," for kind in kinds for region in regions])
    hosts = supervisor_machines(["lambda"])
    assert [offer.gpu for offer in shortlist(hosts)] == ["", "", "", "", "A10"]

    stock = {"gpu_1x_a10": {"regions_with_capacity_available": [{"name": "region-7"}]}}
    client = SimpleNamespace(LambdaCloudClient=lambda: SimpleNamespace(list_catalog=lambda: stock))
    monkeypatch.setitem(sys.modules, "sky.provision.lambda_cloud.lambda_utils", client)
    monkeypatch.setattr(sdk, "load", lambda: None)
    assert [(offer.gpu, offer.region) for offer in shortlist(in_stock(hosts))] == [("A10", "region-7")]


def test_runpods_spot_prices_are_not_offered(write_catalog):
    write_catalog("runpod", ["1x_L40S_SECURE,L40S,1,16,64,x,0.86,0.26,US,US-TX-3"])
    assert [(offer.spot, offer.usd_per_hour) for offer in list_offers(["runpod"]).offers] == [(False, 0.86)]


@pytest.mark.slow
def test_gcp_gpus_are_priced_with_their_hosts(write_catalog):
    write_catalog(
        "gcp",
        [",L4,1,,,L4,0.5,0.2,us-east1,us-east1-b", "g2-standard-4,,,4,16,,0.25,0.1,us-east1,us-east1-b"],
    )
    show = (
        "from orchestrator.providers.skypilot.catalog import list_offers\n"
        "print([(o.instance_type, o.zone, round(o.usd_per_hour, 2)) for o in list_offers(['gcp']).offers])"
    )
    output = subprocess.check_output([sys.executable, "-c", show], text=True)
    assert output == "[('g2-standard-4', 'us-east1-b', 0.75), ('g2-standard-4', 'us-east1-b', 0.3)]\n"
