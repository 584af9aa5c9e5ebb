"""Which card a provider means by a name in its catalog."""

from dataclasses import replace
from functools import lru_cache

from orchestrator.planning.market.prices import Listing
from orchestrator.runs.records.offers import Offer
from orchestrator.system.gpus import FORM_WORD, FORMS, Gpu, find_gpu, look_up, parse_name

_BF16_FROM = 8.0
_RESERVED_GIB = 0.4  # Of what nvidia-smi counts, by the driver.


def identify(offer: Offer | Listing) -> Gpu | None:
    """None for a card that is not in the table. Where a name leaves the size open, it is the smaller."""
    if isinstance(offer, Offer) and offer.allocation:
        return _own(offer.gpu, offer.allocation.gpu_gib, offer.allocation.capability)
    instance_type = (offer.instance_type or "").upper()
    hint = FORM_WORD.search(instance_type)
    return _identify(offer.provider, offer.gpu, hint[1] if hint else "", "_NC" in instance_type, offer.gpu_count >= 8)


@lru_cache(maxsize=256)
def _own(name: str, free_gib: float, capability: float) -> Gpu:
    """With the memory that is free. A card that is not in the table is given a modest one's speed."""
    if known := find_gpu(name):
        return replace(known, memory_gib=round(min(known.memory_gib, free_gib), 1))
    like = find_gpu("RTXA4000" if capability >= _BF16_FROM else "T4")
    assert like
    return replace(like, model=name, memory_gib=round(free_gib - _RESERVED_GIB, 1))


@lru_cache(maxsize=4096)
def _identify(provider: str, gpu: str, hint: str, nc_series: bool, whole_machine: bool) -> Gpu | None:
    name = parse_name(gpu)
    form = name.form or FORMS.get(hint)
    if form is None and provider == "azure" and nc_series:
        form = "NVL" if name.model == "H100" else "PCIe"
    if form is None and (provider == "runpod" or (provider == "lambda" and name.model == "A100" and not whole_machine)):
        form = "PCIe"
    return look_up(name, form)
