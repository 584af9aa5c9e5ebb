"""Tests when a save is due, and how the automatic interval between saves is chosen."""

import math

import pytest

from orchestrator.checkpoints.intervals import best_interval_s, due_by_step, interval_s
from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs.records.offers import Candidate, Offer

SPOT = Candidate(
    offer=Offer(provider="aws", spot=True, usd_per_hour=2), preemptions_per_hour=0.2, upload_usd_per_gb=0.09
)


def test_an_epoch_that_ends_inside_a_step_is_saved_after_that_step():
    steps = [step for step in range(1, 12) if due_by_step(Checkpoint(every_epoch=True), step, 10 / 3)]
    assert steps == [4, 7, 10]


@pytest.mark.parametrize("save_bytes", [10**8, 10**9, 4 * 10**9])
def test_auto_is_the_interval_that_costs_least(save_bytes):
    def usd_per_hour(every_s):
        return (3 * 2 / 3600 + save_bytes / 1e9 * 0.09) * 3600 / every_s + 0.2 * every_s / 2 * 2 / 3600

    chosen = best_interval_s(SPOT, stall_s=3, save_s=10, save_gb=save_bytes / 1e9)
    assert chosen == pytest.approx(min(range(1, 20_000), key=usd_per_hour), abs=1)


def test_auto_is_the_default_only_without_another_interval():
    def every_s(**rules):
        return interval_s(Checkpoint(**rules), 900, step_s=math.inf, epoch_s=math.inf)

    assert every_s(every_steps=5) == every_s(every_epoch=True) == math.inf
    assert every_s(every_minutes=600) == 36_000
    assert every_s(every_steps="auto", every_minutes=600) == every_s(keep_every_steps=5) == every_s() == 900


def test_the_rule_that_fires_most_often_sets_the_interval():
    rules = Checkpoint(every_steps=50, every_minutes=10, every_epoch=True, keep_every_steps=40)
    assert interval_s(rules, 900, step_s=10, epoch_s=5000) == 400
    assert interval_s(rules, 900, step_s=100, epoch_s=5000) == 600
    assert interval_s(rules, 900, step_s=100, epoch_s=300) == 300
    assert interval_s(Checkpoint(every_steps=50), 900, step_s=None, epoch_s=None) == 900
