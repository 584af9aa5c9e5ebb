"""Builds AdamW and its learning-rate schedule. The rate is a function of the step, so there is no state to save."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import torch

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.cooldown import Spans, spans_before
from trainers.train.modeling.parts import whole_shape
from trainers.train.optimizer.adamw8bit import AdamWState8bit
from trainers.train.optimizer.state import AdamWState, AdamWState32bit

_LEGACY_WARMUP_SHARE = 0.03


@dataclass(frozen=True)
class Schedule:
    """The curves of transformers' schedules of the same names, except that warm-up starts above zero.

    `wsd` holds the peak, and comes down only in the spans that `rate` is given.
    """

    kind: str
    peak: float
    warmup_steps: int
    total_steps: int
    floor: float = 0.0
    from_zero: bool = False  # The first step has a rate of zero, as in runs that were launched before version 0.3.

    @classmethod
    def of(cls, recipe: Recipe, total_steps: int, *, from_zero: bool = False) -> "Schedule":
        """Takes a recipe with its derived settings. Only runs of earlier versions may leave the warm-up unset."""
        train = recipe.train
        assert train.learning_rate
        warmup_steps = int(_LEGACY_WARMUP_SHARE * total_steps) if train.warmup_steps is None else train.warmup_steps
        if train.warmup_ratio is not None:  # As a float, 0.07 of 100 steps would round up to 8.
            warmup_steps = math.ceil(Fraction(str(train.warmup_ratio)) * total_steps)
        floor = min(train.min_learning_rate, train.learning_rate)
        return cls(train.schedule, train.learning_rate, warmup_steps, total_steps, floor, from_zero)

    def rate(self, step: int, cooldown: Spans = ()) -> float:
        """Returns the learning rate of a step. Steps count from 1."""
        if spans := spans_before(cooldown, step):
            held = self.rate(spans[0][0])  # This is the peak, unless the cooldown began during the warm-up.
            floor = min(self.floor, held)
            return floor + (held - floor) * (1 - math.sqrt(_cooldown_progress(spans, step)))
        done = step - 1
        if done < self.warmup_steps:
            return self.peak * (done if self.from_zero else step) / self.warmup_steps
        if self.kind == "wsd":
            return self.peak
        progress = (done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        fractions = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.floor + (self.peak - self.floor) * fractions[self.kind]


def _cooldown_progress(spans: Spans, step: int) -> float:
    """Returns how far the cooldown has come, from 0 to 1. Each span goes on evenly from where the one before stood."""
    left = 1.0
    for (after_step, last_step), until in zip(spans, [*(after for after, _ in spans[1:]), step], strict=True):
        left *= max(0, last_step - until) / (last_step - after_step)
    return 1 - left


def make_adamw(parameters: Iterable[torch.nn.Parameter], recipe: Recipe) -> AdamWState:
    by_decay: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in parameters:
        is_matrix = len(whole_shape(parameter)) > 1
        by_decay.setdefault(recipe.train.weight_decay if is_matrix else 0.0, []).append(parameter)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    # From random weights, gradients change quickly. The lower second beta is the usual guard against loss spikes.
    usual_beta2, beta2 = 0.95 if recipe.training.from_scratch else 0.999, recipe.train.adam_beta2
    betas = (recipe.train.adam_beta1, usual_beta2 if beta2 is None else beta2)
    return (AdamWState8bit if recipe.train.optimizer == "adamw8bit" else AdamWState32bit)(groups, betas)
