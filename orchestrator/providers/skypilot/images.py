"""Choose the system image at providers that no longer offer SkyPilot's default one."""

import contextlib
import importlib
import os
import re
from collections.abc import Sequence

from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import sdk
from orchestrator.runs.records.offers import Offer

_LIMIT_S = 15
# The open driver of the usual image does not support the V100, and neither does CUDA 13.
_VERDA_USUAL, _VERDA_V100 = "24.04.cuda13.0.docker", "24.04.cuda12.9-v100.docker"
_CUDA = re.compile(r"cuda-?(\d+)\.(\d+)")


def default_image(offer: Offer) -> str | None:
    """Returns None where SkyPilot's choice, or the user's own setting for it, stands."""
    if offer.provider != "verda" or os.environ.get("SKYPILOT_VERDA_IMAGE_ID"):
        return None
    listed: list[str] = []
    with contextlib.suppress(ProviderError):  # The launch that follows reports an outage or a bad key.
        listed = sdk.within(_LIMIT_S, "list Verda's images", lambda: _verda_images(offer))
    return _choose_verda_image(offer, listed)


def _verda_images(offer: Offer) -> list[str]:
    """Verda's list of instance types still names retired images, and this list does not."""
    sdk.load()
    client = importlib.import_module("sky.adaptors.verda")._HTTPClient()
    images = client.get("/images", {"instance_type": offer.instance_type}, timeout=_LIMIT_S).json()
    return [image["image_type"] for image in images]


def _choose_verda_image(offer: Offer, listed: Sequence[str]) -> str:
    """Returns the known image while Verda offers it, and after that the one with the newest CUDA."""
    is_v100 = offer.gpu.startswith("V100")
    known = _VERDA_V100 if is_v100 else _VERDA_USUAL

    def rank(name: str) -> tuple[bool, bool, bool, list[int], bool]:
        cuda = [int(part) for part in found.groups()] if (found := _CUDA.search(name)) else []
        is_confidential = "cc" in re.split(r"[.-]", name)
        return name == known, not is_confidential, ("v100" in name) == is_v100, cuda, "docker" in name

    return max((name for name in listed if _CUDA.search(name) or not offer.gpu), key=rank, default=known)
