"""The supervisor: a loop around `policy.decide`, and the ways to start and stop it."""

from orchestrator.supervisor.control import cancel, hand_over, request_cancel, supervise

__all__ = ["cancel", "hand_over", "release_machines", "request_cancel", "supervise"]
