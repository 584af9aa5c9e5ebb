"""Faults to put into the supervisor, each of which the simulation must catch.

`python -m tests.simulation.sabotage` finds a seed for each, which is needed when a change moves the seeds' stories.
"""

import re
import sys
from unittest.mock import patch

from orchestrator.policy import budget, choice, health
from orchestrator.policy.actions import End
from orchestrator.runs.billing import ledger
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.supervisor import loop, outage
from orchestrator.supervisor.fleet import Fleet
from tests.simulation import cloud
from tests.simulation.scenario import BOOKS, Scenario
from tests.simulation.store import MemoryStore

_release_ended = Fleet._release_ended


def _lost_by_silence(observation, attempt):
    return End("preempted") if attempt.heartbeat and observation.now - attempt.heartbeat.at > 25 else None


# What is replaced, by what, and the complaint.
FAULTS = {
    "trusts any release": (
        Fleet,
        "_release_ended",
        lambda *args: _release_ended(*args[:3], True),
        "left|still existed",
    ),
    "ignores the budget": (budget, "worker_allowance_s", lambda *_: 1e6, "overspent"),
    "trusts silence": (health, "_end_if_lost", _lost_by_silence, "was healthy"),
    "lets a boot outlast the allowance": (health, "_end_for_expiry", lambda _: None, "overspent"),
    "lets it do so while the store is down": (outage.Outage, "release_overdue", lambda *_: None, "overspent"),
    "trusts its own clock": (MemoryStore, "now", MemoryStore.own_time, "overspent"),
    "wakes up and goes on": (Lease, "recheck", Lease._write, "deleted run|another life"),
    "fails at a damaged record": (codec, "read_if_intact", codec.read_optional, "is damaged"),
    "trusts books that have lost events": (loop, "reconcile", lambda *_: None, "left|still existed"),
    "takes a rewrite for progress": (choice, "may_have_repeated_saves", lambda _: False, "crash loop|unfinished"),
    "gives up on a short denial": (outage, "_GRACE_S", 120 - 3600, "short outage"),
    "counts on the listed price": (budget, "PRICE_MARGIN", 1, "overspent"),
    "counts on a cap that it never sends": (cloud, "node_config", lambda _: {}, "overspent"),
    "forgets what a price may have been while it was away": (budget, "price_holdback_usd", lambda *_: 0.0, "overspent"),
    "leaves disks off the bill": (ledger, "extras_usd", lambda *_: 0.0, "the invoice is"),
}


def _rises_steeply(scenario):
    market, lasts = scenario.market, scenario.cloud.spot_life_s > 1000
    return scenario.money != "roomy" and lasts and market.spot_share < 0.5 and market.mood in ("rising", "spiky")


# Setting a scenario up takes far less than running it, so the search skips those that cannot show a fault.
PROMISING = {
    "lets a boot outlast the allowance": lambda s: s.money == "tiny" and s.cloud.slow_boots,
    "lets it do so while the store is down": lambda s: s.money == "tiny" and s.cloud.slow_boots and s.outage.spans,
    "trusts its own clock": lambda s: s.money == "tiny",
    "trusts books that have lost events": lambda s: s.fragile is BOOKS and s.mishaps,
    "takes a rewrite for progress": lambda s: s.cloud.crashes and s.money == "tiny",  # Or it loops for a day.
    "gives up on a short denial": lambda s: s.outage.spans,
    "counts on the listed price": lambda s: s.money == "tiny",
    "counts on a cap that it never sends": _rises_steeply,
    "forgets what a price may have been while it was away": _rises_steeply,
}


def complaint(fault, seed):
    with patch.object(*FAULTS[fault][:3]):
        try:
            Scenario(seed).run()
        except Exception as error:
            return str(error)
    return ""


if __name__ == "__main__":
    for fault in sys.argv[1:] or FAULTS:
        promising = (seed for seed in range(100_000) if PROMISING.get(fault, bool)(Scenario(seed)))
        seeds = (seed for seed in promising if re.search(FAULTS[fault][3], complaint(fault, seed)))
        print(f'"{fault}": {next(seeds, None)},', flush=True)
