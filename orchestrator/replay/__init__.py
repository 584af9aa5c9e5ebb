"""Replays jobs over recorded spot capacity, to see what a policy would have cost. This is `orch simulate`."""
