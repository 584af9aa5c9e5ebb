"""Decides whether a resume gives up a run's cooldown, to go on at the full rate from the checkpoint before it."""

import math

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.cooldowns import read_cooldown, was_trained_under
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import usd, utc_time
from orchestrator.policy import carry_over, market
from orchestrator.policy.auto_steps import LimitsLeft
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.cooldown import Cooldown
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.status import Status
from orchestrator.storage.base import Store


def cooldown_to_give_up(store: Store, old: RunSpec, new: RunSpec) -> Cooldown | None:
    """Returns the run's cooldown, if it has one and its new spec raises a limit that may have led to it.

    The stored decision is read, since a machine may have been lost before it could report that.
    """
    cooldown = read_cooldown(store, old)
    may_change = cooldown and cooldown.descents and new.recipe.train.cools_down and not new.recipe.train.cooldown
    return cooldown if cooldown and may_change and _raises_a_limit(old, new, cooldown) else None


def with_expected_steps(status: Status, new: RunSpec) -> RunSpec:
    """Returns the spec with the steps that its budget would buy at the run's cost so far, to size its machines by."""
    if not (new.planned_steps and new.budget_usd and status.spent_usd and status.state.step):
        return new
    bought_steps = math.ceil(status.state.step * new.budget_usd / status.spent_usd)
    return new.replace(planned_steps=max(new.planned_steps, min(bought_steps, new.total_steps or 0)))


def _raises_a_limit(old: RunSpec, new: RunSpec, cooldown: Cooldown) -> bool:
    if cooldown.descents[0].cause == "early_stop":
        return new.recipe.train.early_stop != old.recipe.train.early_stop
    if not new.recipe.train.has_auto_steps:
        return (new.total_steps or 0) > (cooldown.last_step or 0)
    has_later_deadline = old.deadline_at is not None and (new.deadline_at is None or new.deadline_at > old.deadline_at)
    has_more_steps = (new.total_steps or 0) > (old.total_steps or 0)
    return has_later_deadline or has_more_steps or (new.budget_usd or 0) > (old.budget_usd or 0)


def extended(store: Store, status: Status, new: RunSpec, cooldown: Cooldown) -> RunSpec | None:
    """Returns the spec without its cooldown, or None if an unfinished run gets further by finishing that.

    Raises InputError if a finished run would get no further, since a shorter run would then replace its result.
    """
    run = new.name
    assert cooldown.after_step is not None and cooldown.last_step
    last_step = _reachable_step(status, new, cooldown.after_step)
    if last_step <= cooldown.last_step:
        if status.state.verdict != "succeeded":
            return None
        raise InputError(
            f"{run} would go back to step {cooldown.after_step:,}, where its cooldown began, and get no further than "
            f"the {cooldown.last_step:,} that it has. {_limits_left(status, new)}Nothing was changed."
        )
    if not any(was_trained_under(manifest, ()) for manifest in list_checkpoints(store, run)):
        raise InputError(
            f"{run} has lost its checkpoint of step {cooldown.after_step:,}, from before its cooldown. "
            f"Go on from its result in a new run, with `model: run:{run}`."
        )
    return new.replace(extensions=new.extensions + 1, planned_steps=last_step if new.planned_steps else None)


def _reachable_step(status: Status, spec: RunSpec, from_step: int) -> int:
    """Returns the last step that the best machine would reach from `from_step`, at the speed measured so far."""
    most_steps, attempts = spec.total_steps or 0, status.state.attempts
    if not spec.recipe.train.has_auto_steps:
        return most_steps
    limits, shares = LimitsLeft.of(Observation(spec, status.state, status.at)), [0.0]
    setups_s = [attempt.setup_s for attempt in attempts if attempt.setup_s is not None]
    for candidate in carry_over.candidates_at_measured_speed(spec, attempts):
        candidate = candidate.replace(setup_hours=setups_s[-1] / 3600) if setups_s else candidate
        share = min(1 - from_step / most_steps, limits.share_on(candidate))
        shares += [share] if market.is_allowed(candidate, spec.recipe.compute, share) else []
    return from_step + round(max(shares) * most_steps)


def _limits_left(status: Status, spec: RunSpec) -> str:
    parts = [f"may take {spec.total_steps:,} steps"]
    parts += (
        [f"has {usd(max(0.0, spec.budget_usd - status.spent_usd))} left"] if spec.billed and spec.budget_usd else []
    )
    parts += [f"must end by {utc_time(spec.deadline_at)}"] if spec.deadline_at else []
    return f"It {', and '.join(parts)}. "
