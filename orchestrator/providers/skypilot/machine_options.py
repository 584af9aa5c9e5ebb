"""Chooses what a launch requests beyond the instance type: the fast network, a cap on the spot price, and the image."""

import contextlib
import importlib
import os
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.pricing import spot
from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import sdk
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer

# AWS lets a machine with a public address have one EFA interface, so these are the Gbit/s of one network card.
_AWS_GBIT_S = {
    "g4dn.8xlarge": 50,
    "g4dn.12xlarge": 50,
    "g4dn.16xlarge": 50,
    "g4dn.metal": 100,
    **{f"{family}.{size}xlarge": 25 for family in ("g5", "g6", "g6e") for size in (8, 16)},
    "g5.12xlarge": 40,
    "g5.24xlarge": 50,
    "g5.48xlarge": 100,
    "g6.12xlarge": 40,
    "g6.24xlarge": 50,
    "g6.48xlarge": 100,
    "gr6.8xlarge": 25,
    **{f"{family}.{size}xlarge": 100 for family in ("g6e", "g7e") for size in (12, 24, 48)},
    "g6e.16xlarge": 35,
    "g7e.8xlarge": 100,
    "p4d.24xlarge": 100,
    "p4de.24xlarge": 100,
    "p5.4xlarge": 100,
    "p5.48xlarge": 100,
    "p5e.48xlarge": 100,
    "p5en.48xlarge": 200,
    "p6-b200.48xlarge": 400,
    "p6-b300.48xlarge": 400,
}
# SkyPilot's image for EFA dates from August 2025, and torch needs a later driver on these families.
_AWS_BLACKWELL = ("g7e.", "p6-")
_AWS_LATEST_EFA_IMAGE = (
    "resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id"
)
# SkyPilot sets up GPUDirect-TCPX on these instance types, and refuses the fast network on GCP's others.
_GCP_GBIT_S = {"a3-highgpu-8g": 800, "a3-edgegpu-8g": 400}
# These are the platforms and regions for which SkyPilot knows an InfiniBand fabric. Only 8-GPU machines join one.
_NEBIUS_FABRICS = {
    ("gpu-h100-sxm", "eu-north1"),
    ("gpu-h200-sxm", "eu-north1"),
    ("gpu-h200-sxm", "eu-west1"),
    ("gpu-h200-sxm", "us-central1"),
    ("gpu-b200-sxm", "us-central1"),
    ("gpu-b200-sxm-a", "me-west1"),
    ("gpu-b300-sxm", "uk-south1"),
}
_NEBIUS_GBIT_S = 3200

_LIST_IMAGES_TIMEOUT_S = 15
# The open driver of the usual image does not support the V100, and neither does CUDA 13.
_VERDA_USUAL_IMAGE, _VERDA_V100_IMAGE = "24.04.cuda13.0.docker", "24.04.cuda12.9-v100.docker"
_CUDA_VERSION = re.compile(r"cuda-?(\d+)\.(\d+)")


def fast_network_gb_s(offer: Offer) -> float | None:
    """Returns each node's GB/s on the fast network, or None where SkyPilot cannot give this offer one."""
    instance_type = offer.instance_type or ""
    if offer.provider == "nebius":
        has_fabric = offer.gpu_count == 8 and (instance_type.partition("_")[0], offer.region) in _NEBIUS_FABRICS
        return _NEBIUS_GBIT_S / 8 if has_fabric else None
    gbit_s = {"aws": _AWS_GBIT_S, "gcp": _GCP_GBIT_S}.get(offer.provider, {}).get(instance_type)
    return gbit_s / 8 if gbit_s else None


def resources(machine: Machine) -> dict[str, Any]:
    """Returns what to add to the `resources` of SkyPilot's task."""
    return {"network_tier": "best"} if machine.offer.nodes > 1 and fast_network_gb_s(machine.offer) else {}


def node_config(machine: Machine, *, needs_cuda_13: bool = False) -> dict[str, Any]:
    """Returns what to merge into the cluster's `node_config`, for the options that SkyPilot has no setting for."""
    offer, config = machine.offer, dict[str, Any]()
    if offer.provider == "aws" and offer.spot:
        max_usd_per_hour = offer.max_usd_per_hour or spot.with_ceiling(offer).max_usd_per_hour or 0.0
        config["InstanceMarketOptions"] = {"SpotOptions": {"MaxPrice": f"{max_usd_per_hour / offer.nodes:.6f}"}}
    if offer.provider == "aws" and resources(machine) and (offer.instance_type or "").startswith(_AWS_BLACKWELL):
        config["ImageId"] = _AWS_LATEST_EFA_IMAGE
    if offer.provider == "runpod" and needs_cuda_13:
        config["NeedsCuda13"] = True  # pods.py then asks RunPod for a host with such a driver.
    return config


def default_image(offer: Offer) -> str | None:
    """Returns the system image to use at a provider that no longer offers SkyPilot's default, which is only Verda.

    Returns None where SkyPilot's choice, or the user's own setting, applies.
    """
    if offer.provider != "verda" or os.environ.get("SKYPILOT_VERDA_IMAGE_ID"):
        return None
    images: list[str] = []
    with contextlib.suppress(ProviderError):  # The launch that follows reports an outage or a bad key.
        images = sdk.with_timeout(_LIST_IMAGES_TIMEOUT_S, "list Verda's images", lambda: _verda_images(offer))
    return _choose_verda_image(offer, images)


def _verda_images(offer: Offer) -> list[str]:
    """Returns Verda's images for the instance type.

    Its list of instance types will not do, as it names retired images.
    """
    sdk.load()
    client = importlib.import_module("sky.adaptors.verda")._HTTPClient()
    images = client.get("/images", {"instance_type": offer.instance_type}, timeout=_LIST_IMAGES_TIMEOUT_S).json()
    return [image["image_type"] for image in images]


def _choose_verda_image(offer: Offer, images: Sequence[str]) -> str:
    """Returns the known image while Verda offers it, and otherwise the suitable image with the newest CUDA."""
    is_v100 = offer.gpu.startswith("V100")
    known = _VERDA_V100_IMAGE if is_v100 else _VERDA_USUAL_IMAGE

    def rank(name: str) -> tuple[bool, bool, bool, list[int], bool]:
        cuda = [int(part) for part in match.groups()] if (match := _CUDA_VERSION.search(name)) else []
        is_confidential = "cc" in re.split(r"[.-]", name)
        return name == known, not is_confidential, ("v100" in name) == is_v100, cuda, "docker" in name

    return max((name for name in images if _CUDA_VERSION.search(name) or not offer.gpu), key=rank, default=known)
