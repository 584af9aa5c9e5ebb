"""How the GPU names of providers and recipes are matched to known cards."""

import pytest

from orchestrator.planning.market.gpus import identify_gpu
from orchestrator.runs.records.offers import Offer
from orchestrator.system.gpus import GPUS, find_gpu, is_requested


@pytest.mark.parametrize(
    ("provider", "gpu", "instance_type", "card"),
    [
        ("lambda", "A6000", "gpu_1x_a6000", "RTXA6000"),
        ("vast", "RTXA6000", "2x-RTX_A6000-32-65536", "RTXA6000"),
        ("verda", "RTX-A6000", "1A6000.10V", "RTXA6000"),
        ("verda", "RTX-6000-Ada", "1RTX6000ADA.10V", "RTX6000-Ada"),
        ("verda", "A100-80GB-640GB", "8A100.176V", "A100-80GB-SXM"),
        ("verda", "A100-40GB-320GB", "8A100.40S.176V", "A100-40GB-SXM"),
        ("vast", "A100", "1x-A100_PCIE-32-65536", "A100-40GB-PCIe"),
        ("vast", "H100", "1x-H100_NVL-32-65536", "H100-NVL"),
        ("runpod", "H100", "1x_H100_SECURE", "H100-PCIe"),
        ("runpod", "H100-SXM", "1x_H100-SXM_SECURE", "H100-SXM"),
        ("runpod", "A100-80GB", "1x_A100-80GB_SECURE", "A100-80GB-PCIe"),
        ("runpod", "B200", "8x_B200_SECURE", "B200-SXM"),
        ("nebius", "H100", "gpu-h100-sxm_1gpu-16vcpu-200gb", "H100-SXM"),
        ("lambda", "H100", "gpu_1x_h100_pcie", "H100-PCIe"),
        ("lambda", "A100", "gpu_2x_a100", "A100-40GB-PCIe"),
        ("azure", "H100", "Standard_NC40ads_H100_v5", "H100-NVL"),
        ("gcp", "H100-MEGA", "a3-megagpu-8g", "H100-SXM"),
        ("aws", "A10G", "g5.xlarge", "A10G"),
        ("mine", "NVIDIA GeForce RTX 4090", None, "RTX4090"),
        ("mine", "NVIDIA A100-SXM4-80GB", None, "A100-80GB-SXM"),
        ("mine", "l40s", None, "L40S"),
    ],
)
def test_each_providers_name_leads_to_its_card(provider, gpu, instance_type, card):
    assert identify_gpu(Offer(provider=provider, gpu=gpu, instance_type=instance_type, gpu_count=2)).name == card


@pytest.mark.parametrize("name", ["RTX6000", "GH200", "A100-20GB", "L400", "H1000", "T4G", "RTX4090D"])
def test_a_name_that_only_resembles_a_card_is_unknown(name):
    assert find_gpu(name) is None


def test_every_card_is_found_by_its_own_name():
    assert [find_gpu(gpu.name) for gpu in GPUS] == list(GPUS)


@pytest.mark.parametrize(
    ("wanted", "listed", "matches"),
    [
        ("H100", "H100-SXM", True),
        ("h100", "H100-NVL", True),
        ("H100-PCIe", "H100-SXM", False),
        ("A100-80GB", "A100-80GB-640GB", True),
        ("A100", "A100-80GB", False),
        ("L4", "L40S", False),
        ("A6000", "RTX-A6000", True),
        ("gh200", "GH200", True),
    ],
)
def test_a_recipes_gpu_name_matches_only_the_cards_that_it_means(wanted, listed, matches):
    assert is_requested(wanted, listed, find_gpu(listed)) == matches
