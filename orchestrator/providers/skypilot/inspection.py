"""Checks that the machine which was delivered matches the offer, as far as the provider or the machine tells."""

from collections.abc import Sequence

from orchestrator.messages.units import usd
from orchestrator.providers.base import LaunchError
from orchestrator.providers.bootstrap.nodes import Node
from orchestrator.providers.skypilot.failures import is_transient
from orchestrator.providers.skypilot.remote import SetupStatus
from orchestrator.runs.records.machines import PRICE_MARGIN
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import Scope
from orchestrator.system.gpus import wrong_gpus


def price_of(offer: Offer, nodes: Sequence[Node]) -> float | None:
    """Returns the USD an hour for all the offer's nodes, even if only some are listed yet, or None if unknown."""
    return max((node.usd_per_hour or 0.0 for node in nodes), default=0.0) * offer.nodes or None


def check_listed(offer: Offer, nodes: Sequence[Node]) -> None:
    """Raises LaunchError if the provider lists another instance type, other GPUs or a much higher price."""
    for node in nodes:
        if node.instance_type and offer.instance_type and node.instance_type.lower() != offer.instance_type.lower():
            raise _mismatch(offer, f"The machine should be a {offer.instance_type}, but it is a {node.instance_type}.")
        if node.gpu or node.gpu_count:
            _check_gpus(offer, [node.gpu or offer.gpu] * (node.gpu_count or offer.gpu_count))
    if (actual_price := price_of(offer, nodes)) and actual_price > offer.usd_per_hour * PRICE_MARGIN:
        offered_price = usd(offer.usd_per_hour)
        raise _mismatch(
            offer, f"The machine should cost {offered_price}/h, but {offer.provider} charges {usd(actual_price)}/h."
        )


def check_reported(offer: Offer, status: SetupStatus) -> None:
    """Raises LaunchError if a node reports the wrong GPUs, or that its watchdog's self-check has failed."""
    if status.gpus:
        _check_gpus(offer, status.gpus)
    if status.self_check in ("", "ok"):
        return
    cause = status.self_check.partition("Encoded authorization")[0].strip()[:500]
    text = f"The machine's watchdog could not delete it, so nothing was started there. {cause}"
    if is_transient(cause) or "did not start" in cause:
        raise LaunchError("unguarded", text)
    aws_advice = " Let the instance role call ec2:DescribeInstances and ec2:TerminateInstances."
    raise LaunchError("unguarded", text + aws_advice * (offer.provider == "aws"), scope=Scope())


def _check_gpus(offer: Offer, names: Sequence[str]) -> None:
    if problem := wrong_gpus(offer.gpu, offer.gpu_count, names):
        raise _mismatch(offer, problem)


def _mismatch(offer: Offer, problem: str) -> LaunchError:
    scope = Scope(region=offer.region, zone=offer.zone, spot=offer.spot, instance_type=offer.instance_type)
    return LaunchError("mismatch", problem, scope=scope)
