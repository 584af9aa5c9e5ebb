"""The job that serves a run's model, behind an API key."""
