"""Tests the check that a provider lists the machine that was ordered; tests/cloud/test_doctor.py sees it end to end."""

import pytest

from orchestrator.providers.base import LaunchError
from orchestrator.providers.bootstrap.nodes import Node
from orchestrator.providers.skypilot.inspection import check_listed
from orchestrator.runs.records.offers import Offer

OFFER = Offer(
    provider="runpod", region="US", instance_type="1x_L40S_SECURE", gpu="L40S", gpu_count=1, usd_per_hour=0.86
)


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ({"gpu": "NVIDIA GeForce RTX 3090"}, "should have 1x L40S, but it has 1x NVIDIA GeForce RTX 3090"),
        ({"usd_per_hour": 2.58}, "should cost $0.86/h, but runpod charges $2.58/h"),
        ({"instance_type": "1x_A40_SECURE"}, "but it is a 1x_A40_SECURE"),
    ],
)
def test_a_machine_that_is_not_what_was_ordered_rules_its_offer_out(listed, cause):
    check_listed(OFFER, [Node("1", "c", True, gpu="NVIDIA L40S", gpu_count=1, usd_per_hour=0.99)])
    with pytest.raises(LaunchError) as raised:
        check_listed(OFFER, [Node("1", "c", True, **listed)])
    assert cause in str(raised.value) and raised.value.kind == "mismatch" and raised.value.scope.contains(OFFER)
