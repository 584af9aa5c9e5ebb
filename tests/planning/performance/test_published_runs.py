"""Compares the planner's speeds with the published runs that the planner's benchmark lists."""

import pytest

from benchmarks.planner_speed import FURTHER_RUNS, predict


@pytest.mark.parametrize("run", FURTHER_RUNS, ids=str)
def test_the_planned_speed_is_within_40_percent_of_the_published_one(run):
    assert predict(run) == pytest.approx(run.tokens_per_s_per_gpu, rel=0.4)
