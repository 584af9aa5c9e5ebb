"""A standby takes over from a running machine correctly, under failures in every order."""

import itertools

import pytest

from orchestrator.policy import budget, handover
from orchestrator.policy.actions import Launch, SetAllowance, Stop
from orchestrator.supervisor import loop
from tests.simulation.handover_failures import BUDGETS_USD, CAUSES, Handover, cases, run_case

TIGHT_USD = min(BUDGETS_USD)
_send_promotion = loop.Supervisor._send_promotion

# Each entry has the patch that introduces a bug, the failures needed to expose it, and the error that must follow.
BUGS = {
    "stops before the next one is ready": (
        (handover, "advance_handover", lambda observation, *_: None if observation.liveness.stop else Stop("move", "")),
        (),
        "before its successor was ready",
    ),
    "lets both write": (
        (
            loop.Supervisor,
            "_send_promotion",
            lambda self, attempt: _send_promotion(
                self, attempt.replace(took_over_at=attempt.heartbeat and attempt.heartbeat.ready_at)
            ),
        ),
        (),
        "took over while",
    ),
    "gives both the same money": (
        (
            handover,
            "_launch_within_budget",
            lambda observation, _, candidate, why: Launch(candidate, observation.now + 5400, why, standby=True),
        ),
        (),
        "promised",
    ),
    "counts on a cut that it has only asked for": (
        (budget, "settle_cut", lambda machine, *_: machine.cut_to and SetAllowance(machine, machine.cut_to)),
        (),
        "holds more than the journal says",
    ),
    "forgets a standby whose events are lost": (
        (loop, "reconcile", lambda *_: None),
        (("the last events are lost", "booting"), ("the run is cancelled", "booting")),
        "still existed",
    ),
}


@pytest.mark.parametrize(("cause", "budget_usd"), list(itertools.product(CAUSES, BUDGETS_USD)))
def test_a_handover_loses_no_step(cause, budget_usd):
    state = Handover(cause, budget_usd).run().state
    old, new = state.attempts
    assert state.state == "succeeded" and not state.standbys
    assert new.started_at < new.heartbeat.ready_at <= old.heartbeat.stepped_at and old.ended_at <= new.took_over_at
    assert new.from_step == old.step > 0
    assert state.machine(old.machine).cuts == (budget_usd == TIGHT_USD)


def test_a_standby_that_nobody_saw_and_whose_heartbeat_is_lost_is_held_against_the_budget():
    failures = (("the supervisor is gone for hours", "booting"), ("the attempts' records are damaged", "ready"))
    scenario = Handover("move", TIGHT_USD, failures).run()
    assert scenario.tally["failures injected"] == 2
    assert scenario.cloud.invoice_usd(scenario.spec.run_uid) - scenario.unguarded_usd <= TIGHT_USD


def test_a_later_supervisor_of_a_reconciled_journal_does_not_restore_an_allowance_that_was_cut():
    failures = (("the last events are lost", "ready"), ("the supervisor is killed", "saved"))
    scenario = Handover("warning", TIGHT_USD, failures).run()
    assert scenario.tally["failures injected"] == 2
    assert scenario.old.expires_at < scenario.state.attempts[0].started_at + 1.5 * 3600


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "one_in"), [(1, 1), (2, 61), pytest.param(2, 1, marks=[pytest.mark.long, pytest.mark.timeout(3600)])]
)
def test_every_invariant_holds_in_any_order_of_failures(count, one_in):
    assert [problem for _, problem in map(run_case, cases(count)[::one_in]) if problem] == []


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches_a_bug_in_the_handover(bug, monkeypatch):
    replacement, failures, problem = BUGS[bug]
    Handover("warning", TIGHT_USD, failures).run()
    monkeypatch.setattr(*replacement)
    with pytest.raises(AssertionError, match=problem):
        Handover("warning", TIGHT_USD, failures).run()
