"""Turns a run's record into the settings that train it the same way again, or for longer."""

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.status import Status


def as_trained(status: Status) -> Recipe:
    """Returns the run's recipe, with the length and the cooldown that it decided on in place of `steps: auto`."""
    recipe, cooldown = status.spec.recipe, status.cooldown
    # With a fixed length, early stopping ends a run even in its cooldown, which it would not do in a given one.
    if not cooldown.descents or (recipe.train.early_stop and not recipe.train.has_auto_steps):
        return recipe
    return recipe.changed("train", steps=cooldown.last_step, epochs=None, tokens=None, cooldown=cooldown.spans)


def recipe_to_repeat(status: Status) -> Recipe:
    """Returns the recipe as trained, without its limits, and with its last machine's settings for rounding."""
    recipe = as_trained(status).without_limits()
    last = next((attempt for attempt in reversed(status.state.attempts) if attempt.step > attempt.from_step), None)
    if not (last and last.heartbeat and last.heartbeat.execution):
        return recipe
    recipe, offer = recipe.changed("train", **last.heartbeat.execution.model_dump()), last.candidate.offer
    if not offer.gpu:
        return recipe
    return recipe.changed("compute", gpus=(f"{offer.gpu}:{offer.gpu_count}",), nodes=offer.nodes)


def how_to_train_on(status: Status) -> str:
    """Returns the `--set` options that would let a run which has cooled down train for longer."""
    causes = {descent.cause for descent in status.cooldown.descents}
    length = "train.tokens" if status.spec.recipe.train.tokens else "train.epochs"
    settings = {
        "budget": "limits.budget_usd=N",
        "deadline": "limits.deadline=TIME",
        "data": f"{length}=N",
        "early_stop": "train.early_stop=null",
        "steps": "train.steps=N" + " --set train.cooldown=null" * bool(status.spec.recipe.train.cooldown),
    }
    return " ".join(f"--set {setting}" for cause, setting in settings.items() if cause in causes)
