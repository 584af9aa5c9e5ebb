"""What a host's GPUs offer a run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.messages.units import some
from orchestrator.providers.hosts.connection import HostRefusal, call_agent
from orchestrator.recipe.schema import OwnHost
from orchestrator.runs.records.offers import HOST, Capabilities, HostAllocation, Offer
from orchestrator.system.gpus import find_gpu, parse_name


def capabilities_at(host: OwnHost) -> Capabilities:
    """Returns the capabilities of a host's offers. A host counts as billed if the user has given it a price."""
    return Capabilities(billed=host.usd_per_hour > 0, owned=True)


def offers_at(host: OwnHost) -> list[Offer]:
    """Surveys a host over SSH, and returns its offers. Raises ProviderError if the host cannot be used.

    Each offer has GPUs of one model. Busy GPUs are offered too, since they may become free.
    """
    survey = call_agent(host.address, "survey", folder=host.folder)
    if absent := sorted(set(host.devices) - {gpu["index"] for gpu in survey["gpus"]}):
        present = some([str(gpu["index"]) for gpu in survey["gpus"]], 16)
        raise HostRefusal(f"`devices` names GPU {absent[0]}, but it has only {present}.")
    gpus_by_model = defaultdict(list)
    for gpu in survey["gpus"]:
        if not host.devices or gpu["index"] in host.devices:
            gpus_by_model[gpu["name"]].append(gpu)
    return [offer for gpus in gpus_by_model.values() for offer in _offers_for_model(host, survey, gpus)]


def _offers_for_model(host: OwnHost, survey: dict[str, Any], gpus: list[dict[str, Any]]) -> Iterator[Offer]:
    """Yields an offer for each useful number of these GPUs, which are all of one model."""
    name, free_gib = gpus[0]["name"], sorted((gpu["free_gib"] for gpu in gpus if not gpu["busy"]), reverse=True)
    known_gpu = find_gpu(name)
    for count in sorted({count for count in (1, 2, 4, 8, len(free_gib), len(gpus)) if 0 < count <= len(gpus)}):
        busy = count > len(free_gib)
        yield Offer(
            provider=HOST,
            region=host.address,
            gpu=known_gpu.name if known_gpu else parse_name(name).model,
            gpu_count=count,
            usd_per_hour=host.usd_per_hour,
            vcpus=survey["cores"],
            ram_gib=survey["ram_gib" if busy else "free_ram_gib"],
            capabilities=capabilities_at(host),
            allocation=HostAllocation(
                folder=host.folder,
                gpu_uuids=tuple(gpu["uuid"] for gpu in gpus),
                gpu_gib=min(gpu["gib"] for gpu in gpus) if busy else free_gib[count - 1],
                capability=gpus[0]["capability"],
                disk_gb=survey["disk_gb"],
                models=tuple(name.removeprefix("models--").replace("--", "/") for name in survey["models"]),
                has_packages=survey["has_packages"],
                has_compiler=survey["has_compiler"],
                busy=busy,
            ),
        )
