"""Works out which GPU a provider means by a name in its catalog."""

from dataclasses import replace
from functools import lru_cache

from orchestrator.planning.market.prices import Listing
from orchestrator.runs.records.offers import Offer
from orchestrator.system.gpus import FORM_WORD, FORMS, Gpu, find_gpu, look_up_gpu, parse_name

_BF16_CAPABILITY = 8.0
_RESERVED_GIB = 0.4  # The driver reserves this much of the memory that nvidia-smi reports.


def identify_gpu(offer: Offer | Listing) -> Gpu | None:
    """Returns the offer's GPU, or None if it is unknown. A name that fits several memory sizes means the smallest."""
    if isinstance(offer, Offer) and offer.allocation:
        return _host_gpu(offer.gpu, offer.allocation.gpu_gib, offer.allocation.capability)
    instance_type = (offer.instance_type or "").upper()
    hint = FORM_WORD.search(instance_type)
    return _identify(offer.provider, offer.gpu, hint[1] if hint else "", "_NC" in instance_type, offer.gpu_count >= 8)


@lru_cache(maxsize=256)
def _host_gpu(name: str, free_gib: float, capability: float) -> Gpu:
    """Returns an own host's GPU, with only its free memory. An unknown model is given the speed of a modest GPU."""
    if known := find_gpu(name):
        return replace(known, memory_gib=round(min(known.memory_gib, free_gib), 1))
    stand_in = find_gpu("RTXA4000" if capability >= _BF16_CAPABILITY else "T4")
    assert stand_in
    return replace(stand_in, model=name, memory_gib=round(free_gib - _RESERVED_GIB, 1))


@lru_cache(maxsize=4096)
def _identify(provider: str, gpu: str, form_hint: str, nc_series: bool, whole_machine: bool) -> Gpu | None:
    name = parse_name(gpu)
    form = name.form or FORMS.get(form_hint)
    if form is None and provider == "azure" and nc_series:
        form = "NVL" if name.model == "H100" else "PCIe"
    if form is None and (provider == "runpod" or (provider == "lambda" and name.model == "A100" and not whole_machine)):
        form = "PCIe"
    return look_up_gpu(name, form)
