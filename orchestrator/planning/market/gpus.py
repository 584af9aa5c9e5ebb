"""Which card a provider means by a name in its catalog."""

from functools import lru_cache

from orchestrator.gpus import FORM_WORD, FORMS, Gpu, look_up, parse_name
from orchestrator.planning.market.prices import Listing
from orchestrator.runs.records import Offer


def identify(offer: Offer | Listing) -> Gpu | None:
    """None for a card that is not in the table. Where a name leaves the size open, it is the smaller."""
    instance_type = (offer.instance_type or "").upper()
    hint = FORM_WORD.search(instance_type)
    return _identify(offer.provider, offer.gpu, hint[1] if hint else "", "_NC" in instance_type, offer.gpu_count >= 8)


@lru_cache(maxsize=4096)
def _identify(provider: str, gpu: str, hint: str, nc_series: bool, whole_machine: bool) -> Gpu | None:
    name = parse_name(gpu)
    form = name.form or FORMS.get(hint)
    if form is None and provider == "azure" and nc_series:
        form = "NVL" if name.model == "H100" else "PCIe"
    if form is None and (provider == "runpod" or (provider == "lambda" and name.model == "A100" and not whole_machine)):
        form = "PCIe"
    return look_up(name, form)
