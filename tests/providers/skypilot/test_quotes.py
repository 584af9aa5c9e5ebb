"""Tests how prices are read again from catalogs and from AWS, whose fake replies botocore validates."""

import importlib
from datetime import UTC, datetime

import boto3
import pytest
from botocore.stub import ANY, Stubber

from orchestrator.providers.skypilot import quotes, sdk
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer

HEADER = "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,AvailabilityZone"
VERDA = Offer(provider="verda", region="FIN-03", instance_type="1L40S.20V", gpu="L40S", gpu_count=1, usd_per_hour=0.5)
AWS = VERDA.replace(provider="aws", region="us-east-1", zone="use1-az6", instance_type="g6e.xlarge", spot=True)


@pytest.fixture
def publish(home):
    """Returns a function that replaces a provider's catalog with one row."""

    def publish(provider, row):
        (path := home / ".sky/catalogs/v8" / provider).mkdir(parents=True, exist_ok=True)
        (path / "vms.csv").write_text(f"{HEADER}\n{row}\n")

    return publish


@pytest.fixture
def ec2(monkeypatch):
    client = boto3.client("ec2", "us-east-1", aws_access_key_id="none", aws_secret_access_key="none")
    sdk.load()
    monkeypatch.setattr(importlib.import_module("sky.adaptors.aws"), "client", lambda *_, **__: client)
    monkeypatch.setattr(quotes, "aws_zone_names", lambda ids: {"use1-az6": "us-east-1b"})
    with Stubber(client) as stubber:
        yield stubber


def queue_price_history(ec2, *rows):
    """Queues EC2's next spot price history, from rows of a zone, a time and a price."""
    history = [
        {
            "InstanceType": "g6e.xlarge",
            "AvailabilityZone": zone,
            "SpotPrice": price,
            "Timestamp": datetime.fromtimestamp(at, UTC),
        }
        for zone, at, price in rows
    ]
    expected_params = {"InstanceTypes": ["g6e.xlarge"], "ProductDescriptions": ["Linux/UNIX"], "StartTime": ANY}
    ec2.add_response("describe_spot_price_history", {"SpotPriceHistory": history}, expected_params)


def prices(*offers):
    """Returns the current price and the price ceiling of each offer that gets a quote."""
    return [(quote.usd_per_hour, quote.max_usd_per_hour) for quote in SkyPilotProvider().quotes(offers)]


def test_a_newer_catalog_prices_spot_and_its_ceiling(publish):
    for on_demand, spot in ((0.9, 0.3), (1.1, 0.75)):
        publish("verda", f"1L40S.20V,L40S,1,20,60,x,{on_demand},{spot},FIN-03,")
        assert prices(VERDA.replace(spot=True)) == [(spot, on_demand)]
    gone = Machine(name="m", offer=VERDA.replace(spot=True), requested_at=0, gone_at=1)
    assert SkyPilotProvider().price(gone) == 0.75


def test_an_on_demand_price_from_the_users_own_file_is_kept(publish):
    publish("verda", "1L40S.20V,L40S,1,20,60,x,0.9,0.3,FIN-03,")
    assert prices(VERDA) == []
    assert prices(VERDA.replace(in_catalog=True, nodes=2)) == [(1.8, None)]


def test_an_offer_that_has_left_the_catalog_or_a_damaged_catalog_gives_no_price(publish):
    for row in ("8B200,B200,8,20,60,x,30,9,FIN-03,", "1L40S.20V,L40S,1,20,60,x,dear,,FIN-03,"):
        publish("verda", row)
        assert prices(VERDA.replace(spot=True)) == []


@pytest.mark.slow
def test_aws_names_the_latest_price_of_the_offers_own_zone_and_its_history(ec2):
    rows = [("us-east-1b", 2000, "0.61"), ("us-east-1a", 1500, "0.9"), ("us-east-1b", 1000, "0.4")]
    queue_price_history(ec2, *rows)
    assert prices(AWS, AWS.replace(zone=None, nodes=2)) == [(0.61, None), (1.8, None)]
    queue_price_history(ec2, *rows)
    machine = Machine(name="m", offer=AWS, requested_at=0)
    assert SkyPilotProvider().price_history(machine, 1200) == [(1000, 0.4), (2000, 0.61)]


@pytest.mark.slow
def test_where_aws_refuses_the_catalogs_price_is_used_for_choosing_but_not_for_billing(ec2, publish):
    publish("aws", "g6e.xlarge,L40S,1,4,32,x,1.86,0.7,us-east-1,use1-az6")
    for _ in range(2):
        ec2.add_client_error("describe_spot_price_history", "UnauthorizedOperation", http_status_code=403)
    assert prices(AWS) == [(0.7, 1.86)]
    assert quotes.spot_price(AWS) is None
