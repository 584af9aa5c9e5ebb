"""How long a job can go on under a provider's notice and still commit its last step. Pure."""

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.options import Option
from trainers.worker.allowance import expected_save_s, lead_s

_SLACK_S = 15.0  # A notice gives its time roughly, and the outcome must be stored too.
_NEAR_STEPS = 3


def may_train_on(recipe: Recipe, option: Option, beat: Heartbeat, left_s: float) -> bool:
    """Only where all that lies ahead has been timed: a script's pauses are unknown, and so is an evaluation."""
    if recipe.command or beat.phase != "training" or not beat.step_s or not expected_save_s(option, beat):
        return False
    every = recipe.train.eval_every_steps
    if every and -beat.step % every <= _NEAR_STEPS:
        return False
    return left_s > lead_s(option, beat) + _SLACK_S
