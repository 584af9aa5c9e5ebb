"""How a group of runs, such as a sweep, divides its budget."""

from orchestrator.experiments.group_runner import share_usd


def test_equal_runs_get_a_share_of_the_budget_that_covers_their_estimate_or_none():
    assert share_usd(100, [1] * 10, open_slots=2) == 10
    assert share_usd(10, [1] * 10, open_slots=2) == 3
    assert share_usd(2, [1] * 10, open_slots=4) == 2
    assert share_usd(0.9, [1] * 10, open_slots=4) is None


def test_unequal_runs_share_by_their_estimates():
    assert [share_usd(100, estimates, open_slots=1) for estimates in ([1, 9], [9, 1])] == [10, 90]
