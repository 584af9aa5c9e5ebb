from orchestrator.experiments.group_runner import share_usd


def test_a_runs_share_of_the_budget():
    assert share_usd(100, [1] * 10, open_lanes=2) == 10
    assert share_usd(10, [1] * 10, open_lanes=2) == 3
    assert share_usd(2, [1] * 10, open_lanes=4) == 2
    assert share_usd(0.9, [1] * 10, open_lanes=4) is None


def test_unequal_runs_share_by_their_estimates():
    assert [share_usd(100, estimates, open_lanes=1) for estimates in ([1, 9], [9, 1])] == [10, 90]
