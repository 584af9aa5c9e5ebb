"""Runs jobs on the user's own hosts, over plain SSH and without root."""
