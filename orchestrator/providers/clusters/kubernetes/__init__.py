"""Runs jobs with `kubectl`, and so with the user's own kubeconfig."""
