"""Tests the decision after each step of whether to save and whether to stop."""

import math
import time

from orchestrator.recipe.schema import Checkpoint
from trainers.session.decisions import StepCoordinator, StepDecision
from trainers.session.link import JobControl


def decide(step=5, stop=None, warning_s=None, coordinator=None, **measured):
    control = JobControl(stop=stop, gone_at=None if warning_s is None else time.time() + warning_s)
    coordinator = coordinator or StepCoordinator(Checkpoint(every_steps=4), 10, None)
    return coordinator.decide(step, control, **{"interval_s": math.inf, "save_s": 0.0, "unsaved_s": 0.0} | measured)


def test_a_notice_starts_a_save_only_if_it_can_finish():
    assert decide(stop="notice", warning_s=1000, save_s=500) == StepDecision(5, "before_stop", "notice")
    assert decide(stop="notice", warning_s=1000, save_s=2000) == StepDecision(5, None, "notice")
    # The notice's time has passed, so the machine was evidently not taken.
    assert decide(stop="notice", warning_s=-1, save_s=2000).save == "before_stop"


def test_the_last_step_is_saved_and_finishes_unless_there_is_a_successor():
    assert decide(10, stop="budget") == StepDecision(10, "last")
    assert decide(10, stop="superseded") == StepDecision(10, None, "superseded")


def test_a_vote_that_arrives_after_its_save_causes_no_second_one():
    coordinator = StepCoordinator(Checkpoint(), None, None)
    # With two ranks, the result of a vote arrives one step late.
    coordinator.ranks.count, coordinator.ranks.vote = 2, lambda numbers: lambda: numbers
    assert [decide(step, coordinator=coordinator, interval_s=0).save for step in (1, 2)] == [None, "due"]
    coordinator.record_save()
    assert [decide(step, coordinator=coordinator).save for step in (3, 4)] == [None, None]
