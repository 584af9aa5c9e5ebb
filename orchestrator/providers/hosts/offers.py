"""What a host's GPUs offer a run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.messages.units import some
from orchestrator.providers.hosts.connection import HostRefuses, ask
from orchestrator.recipe.schema import OwnHost
from orchestrator.runs.records.offers import HOST, Capabilities, HostAllocation, Offer
from orchestrator.system.gpus import find_gpu, parse_name


def capabilities_at(host: OwnHost) -> Capabilities:
    return Capabilities(billed=host.usd_per_hour > 0, owned=True)


def offers_at(host: OwnHost) -> list[Offer]:
    """Raises ProviderError. A job uses GPUs of one model, and busy ones are offered too, since they may come free."""
    found = ask(host.address, "survey", folder=host.folder)
    if absent := sorted(set(host.devices) - {gpu["index"] for gpu in found["gpus"]}):
        present = some([str(gpu["index"]) for gpu in found["gpus"]], 16)
        raise HostRefuses(f"`devices` names GPU {absent[0]}, but it has only {present}.")
    alike = defaultdict(list)
    for gpu in found["gpus"]:
        if not host.devices or gpu["index"] in host.devices:
            alike[gpu["name"]].append(gpu)
    return [offer for gpus in alike.values() for offer in _offers(host, found, gpus)]


def _offers(host: OwnHost, found: dict[str, Any], gpus: list[dict[str, Any]]) -> Iterator[Offer]:
    name, free_gib = gpus[0]["name"], sorted((gpu["free_gib"] for gpu in gpus if not gpu["busy"]), reverse=True)
    known = find_gpu(name)
    for count in sorted({count for count in (1, 2, 4, 8, len(free_gib), len(gpus)) if 0 < count <= len(gpus)}):
        busy = count > len(free_gib)
        yield Offer(
            provider=HOST,
            region=host.address,
            gpu=known.name if known else parse_name(name).model,
            gpu_count=count,
            usd_per_hour=host.usd_per_hour,
            vcpus=found["cores"],
            ram_gib=found["ram_gib" if busy else "free_ram_gib"],
            capabilities=capabilities_at(host),
            allocation=HostAllocation(
                folder=host.folder,
                gpu_uuids=tuple(gpu["uuid"] for gpu in gpus),
                gpu_gib=min(gpu["gib"] for gpu in gpus) if busy else free_gib[count - 1],
                capability=gpus[0]["capability"],
                disk_gb=found["disk_gb"],
                models=tuple(name.removeprefix("models--").replace("--", "/") for name in found["models"]),
                has_packages=found["has_packages"],
                has_compiler=found["has_compiler"],
                busy=busy,
            ),
        )
