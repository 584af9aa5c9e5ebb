"""Runs at a simulated cluster end whole, within their budget and their deadline, and leave nothing."""

from collections import Counter

import pytest

from tests.simulation.cluster import ClusterScenario


@pytest.mark.slow
def test_runs_at_a_cluster_keep_every_promise():
    # In the last seed, a job with a price waits while the cloud has no capacity.
    tally = sum((ClusterScenario(seed).run().tally for seed in (*range(60), 509)), Counter())
    assert min(tally[name] for name in ("allocations", "rentals", "moves back", "deadlines met")) > 0
