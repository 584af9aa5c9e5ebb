"""The supervisor: a loop around `policy.decide`, and the ways to start and stop it. Start reading at loop.py."""
