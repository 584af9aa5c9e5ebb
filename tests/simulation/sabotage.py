"""Bugs to patch into the supervisor, each of which the simulation must catch.

`python -m tests.simulation.sabotage` finds a seed that catches each bug. New seeds are needed when a change to the
supervisor's requests shifts the random draws.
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
from tests.simulation.scenario import JOURNAL_KEYS, Scenario
from tests.simulation.store import MemoryStore

_release_ended = Fleet._release_ended


def _lost_by_silence(observation, attempt):
    return End("preempted") if attempt.heartbeat and observation.now - attempt.heartbeat.at > 25 else None


# Each entry has the object and attribute to patch, the replacement, and a pattern for the error that must follow.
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
    "lets a boot outlast the allowance in an outage": (outage.Outage, "release_overdue", lambda *_: None, "overspent"),
    "trusts its own clock": (MemoryStore, "now", MemoryStore.own_time, "overspent"),
    "wakes up and goes on": (Lease, "recheck", Lease._write, "deleted run|a later run"),
    "fails at a damaged record": (codec, "read_if_intact", codec.read_optional, "is damaged"),
    "trusts a journal that has lost events": (loop, "reconcile", lambda *_: None, "left|still existed"),
    "takes a rewrite for progress": (choice, "may_have_repeated_saves", lambda _: False, "crash loop|unfinished"),
    "gives up on a short denial": (outage, "_GRACE_S", 120 - 3600, "short outage"),
    "counts on the listed price": (budget, "PRICE_MARGIN", 1, "overspent"),
    "counts on a cap that it never sends": (cloud, "node_config", lambda _: {}, "overspent"),
    "forgets what a price may have been while it was away": (budget, "price_holdback_usd", lambda *_: 0.0, "overspent"),
    "leaves disks off the bill": (ledger, "extras_usd", lambda *_: 0.0, "the invoice is"),
}


def _rises_steeply(scenario):
    market, machines_last = scenario.market, scenario.cloud.mean_spot_lifetime_s > 1000
    return (
        scenario.budget_size != "roomy"
        and machines_last
        and market.spot_share < 0.5
        and market.price_pattern in ("rising", "spiky")
    )


# Setting a scenario up is far quicker than running it, so the search skips the scenarios that cannot show the bug.
PROMISING = {
    "lets a boot outlast the allowance": lambda s: s.budget_size == "tiny" and s.cloud.slow_boots,
    "lets a boot outlast the allowance in an outage": lambda s: (
        s.budget_size == "tiny" and s.cloud.slow_boots and s.outage.spans
    ),
    "trusts its own clock": lambda s: s.budget_size == "tiny",
    "trusts a journal that has lost events": lambda s: s.damageable is JOURNAL_KEYS and s.interruptions_left,
    "takes a rewrite for progress": lambda s: (
        s.cloud.crashes and s.budget_size == "tiny"
    ),  # A bigger budget loops for a day.
    "gives up on a short denial": lambda s: s.outage.spans,
    "counts on the listed price": lambda s: s.budget_size == "tiny",
    "counts on a cap that it never sends": _rises_steeply,
    "forgets what a price may have been while it was away": _rises_steeply,
}


def error_with(fault, seed):
    """Runs a seed with a bug patched in, and returns the error's message, or "" if the run passed."""
    with patch.object(*FAULTS[fault][:3]):
        try:
            Scenario(seed).run()
        except Exception as error:
            return str(error)
    return ""


if __name__ == "__main__":
    for fault in sys.argv[1:] or FAULTS:
        promising = (seed for seed in range(100_000) if PROMISING.get(fault, bool)(Scenario(seed)))
        seeds = (seed for seed in promising if re.search(FAULTS[fault][3], error_with(fault, seed)))
        print(f'"{fault}": {next(seeds, None)},', flush=True)
