"""The job that serves a model behind a key."""
