"""What a user's own script calls: `orch.Loop` and `orch.OrchCallback`."""
