"""A user's own script calls these integrations: `orch.Loop` and `orch.OrchCallback`."""
