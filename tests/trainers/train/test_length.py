"""Tests the rates of the `wsd` schedule, and the rules by which its cooldown begins and is shortened."""

import random

import pytest
import torch
from transformers import get_wsd_schedule

from orchestrator.runs.records.cooldown import Cooldown, Descent, TimeLimit
from tests.trainers.train.builders import recipe_for
from trainers.train.length import End, Timing, ends_within, next_descent
from trainers.train.optimizer.adamw import Schedule, make_adamw
from trainers.worker.allowance import limits_for_job

WSD, RATIO, TIMING = Schedule("wsd", peak=1.0, warmup_steps=10, total_steps=10**6, floor=0.1), 0.2, Timing(1.0, 20.0)
UNDECIDED = Cooldown()
DECIDED = Cooldown(descents=(Descent(after_step=800, last_step=1000, cause="budget"),))


def descent_at(step, cooldown, *limits, now=0.0, timing=TIMING):
    ends = [End(10**6, "data"), *ends_within(limits, cooldown, step, RATIO, timing, now)]
    return next_descent(cooldown, step, RATIO, ends)


def test_the_curve_is_that_of_transformers_one_step_ahead():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    theirs = get_wsd_schedule(optimizer, 10, 20, num_stable_steps=70, decay_type="1-sqrt", min_lr_ratio=0.1)
    expected = [theirs.lr_lambdas[0](step) for step in range(10, 101)]
    assert [WSD.rate(step, ((80, 100),)) for step in range(10, 101)] == pytest.approx(expected)


@pytest.mark.parametrize("spans", [((80, 100),), ((80, 100), (85, 92), (90, 91)), ((4, 9),), ((99, 100),)])
def test_any_cooldown_falls_at_every_step_to_exactly_the_floor_and_shortening_changes_no_earlier_rate(spans):
    rates = [WSD.rate(step, spans) for step in range(spans[0][0], spans[-1][1] + 1)]
    assert rates == sorted(set(rates), reverse=True) and rates[-1] == 0.1
    assert all(WSD.rate(step, spans) == WSD.rate(step, spans[:-1]) for step in range(1, spans[-1][0] + 1))


def test_the_cooldown_begins_when_what_is_left_just_pays_for_it_and_its_margin():
    limit = TimeLimit(cause="deadline", ends_at=1000 + 20 + 60, margin_s=50)
    begun = next(
        descent
        for step in range(1, 1000)
        if (descent := descent_at(step, UNDECIDED, limit, now=step)).after_step == step
    )
    assert (begun.cause, begun.after_step / begun.last_step) == ("deadline", pytest.approx(0.8, abs=0.002))
    assert begun.last_step == pytest.approx(1000, abs=2)


def test_the_nearer_limit_is_the_cause_and_the_data_ends_a_run_that_has_time():
    limits = TimeLimit(cause="deadline", ends_at=5000), TimeLimit(cause="budget", ends_at=4000)
    assert descent_at(5, UNDECIDED, *limits).cause == "budget"
    assert descent_at(5, UNDECIDED, TimeLimit(cause="budget", ends_at=1e9)) == Descent(
        after_step=800_000, last_step=10**6, cause="data"
    )


def test_a_loss_within_the_margin_changes_nothing_and_a_greater_one_shortens_the_cooldown():
    limit = TimeLimit(cause="budget", ends_at=320, margin_s=100, reserve_s=40)
    assert descent_at(850, DECIDED, limit, now=100) is None
    shorter = descent_at(850, DECIDED, limit, now=150)
    assert shorter.after_step == 850 and 900 < shorter.last_step < 1000
    assert descent_at(850, DECIDED, limit, now=999).last_step == 851
    assert descent_at(850, DECIDED, limit.replace(ends_at=1e9)) is None  # More time never lengthens it.


def test_a_decision_that_a_restored_step_has_not_reached_is_replaced_whole():
    earlier = descent_at(500, DECIDED, TimeLimit(cause="budget", ends_at=300))
    assert 500 < earlier.after_step < 800 and DECIDED.with_descent(earlier, 500).descents == (earlier,)


def test_early_stopping_begins_a_cooldown_of_the_usual_share_at_once():
    descent = next_descent(UNDECIDED, 400, RATIO, [End(10**6, "data")], stops_early=True)
    assert descent == Descent(after_step=400, last_step=500, cause="early_stop")
    assert next_descent(DECIDED, 900, RATIO, [End(10**6, "data")], stops_early=True) is None


@pytest.mark.parametrize("seed", range(30))
def test_a_run_whose_speed_changes_without_warning_still_ends_in_time(seed):
    rng, cooldown, now, step, times_s = random.Random(seed), UNDECIDED, 0.0, 0, []
    limit, slows_at, slowness = TimeLimit(cause="deadline", ends_at=2000), rng.uniform(0, 1900), rng.uniform(0.5, 3)
    while step < (cooldown.last_step or 10**6):
        times_s.append(rng.uniform(0.5, 1.5) * (slowness if now > slows_at else 1))
        step, now = step + 1, now + times_s[-1]
        timing = Timing(sum(times_s[-500:]) / len(times_s[-500:]), 20.0)
        descent = descent_at(step, cooldown, limit, now=now, timing=timing)
        if descent and (cooldown.descents or descent.after_step == step):
            cooldown = cooldown.with_descent(descent, step)
    assert 1750 < now < 1990 and WSD.rate(step, cooldown.spans) == 0.1


def test_a_worker_counts_only_on_its_allowance_once_the_supervisor_is_silent():
    limits = TimeLimit(cause="deadline", ends_at=9000), TimeLimit(cause="budget", ends_at=5000, valid_until=100)
    assert [limit.ends_at for limit in limits_for_job(limits, 2000, 10, now=99)] == [8990, 4990]
    assert [limit.ends_at for limit in limits_for_job(limits, 2000, 10, now=101)] == [8990, 2000]


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
@pytest.mark.parametrize(
    ("method", "given", "betas"),
    [
        ("full", {}, (0.9, 0.999)),
        ("pretrain", {}, (0.9, 0.95)),
        ("pretrain", {"adam_beta1": 0, "adam_beta2": 0.8}, (0, 0.8)),
    ],
)
def test_adams_betas(method, given, betas, optimizer):
    state = make_adamw([torch.nn.Parameter(torch.zeros(2, 2))], recipe_for(method, optimizer=optimizer, **given))
    assert {group["betas"] for group in state.optimizer.param_groups} == {betas}
