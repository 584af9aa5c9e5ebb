"""Planning: what a recipe needs, which machines it fits, and what finishing it on each would cost."""

from orchestrator.models.builtin import builtin_config
from orchestrator.planning.planner import plan
from orchestrator.planning.result import Plan

__all__ = ["Plan", "builtin_config", "plan"]
