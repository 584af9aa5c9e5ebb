"""Tests the check that a machine's driver reports the GPUs that were ordered."""

import pytest

from orchestrator.system.gpus import wrong_gpus


@pytest.mark.parametrize(
    ("ordered", "reported"),
    [
        ("T4", "Tesla T4"),
        ("V100", "Tesla V100-SXM2-16GB"),
        ("V100-32GB", "Tesla V100-SXM2-32GB"),
        ("A10G", "NVIDIA A10G"),
        ("A10", "NVIDIA A10-24Q"),
        ("A100", "NVIDIA A100-SXM4-40GB"),
        ("A100", "NVIDIA A100 80GB PCIe"),
        ("A100-80GB", "GRID A100D-80C"),
        ("A100-80GB-SXM", "NVIDIA A100-SXM4-80GB"),
        ("H100", "NVIDIA H100 PCIe"),
        ("H100", "NVIDIA H100 NVL"),
        ("H100-SXM", "NVIDIA H100 80GB HBM3"),
        ("H100-MEGA", "NVIDIA H100 80GB HBM3"),
        ("H200-SXM", "NVIDIA H200"),
        ("RTX4090", "NVIDIA GeForce RTX 4090"),
        ("A6000", "NVIDIA RTX A6000"),
        ("RTX-6000-Ada", "NVIDIA RTX 6000 Ada Generation"),
        ("RTXPRO6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
        ("MI300X", "AMD Instinct MI300X OAM"),
        ("A card of next year", "NVIDIA L4"),
    ],
)
def test_a_drivers_name_for_the_ordered_card_passes(ordered, reported):
    assert wrong_gpus(ordered, 2, [reported] * 2) is None


@pytest.mark.parametrize(
    ("ordered", "reported"),
    [
        ("L40S", ["NVIDIA L40"] * 2),
        ("L40S", ["NVIDIA L40S"]),
        ("L40S", ["NVIDIA L40S", "NVIDIA L4"]),
        ("A100-80GB", ["NVIDIA A100-SXM4-40GB"] * 2),
        ("H100-SXM", ["NVIDIA H100 PCIe"] * 2),
        ("RTX4090", ["NVIDIA GeForce GTX 1080 Ti"] * 2),
    ],
)
def test_another_card_less_memory_or_too_few_cards_are_reported(ordered, reported):
    assert wrong_gpus(ordered, 2, reported).startswith(
        f"The machine should have 2x {ordered}, but it has {len(reported)}x "
    )
