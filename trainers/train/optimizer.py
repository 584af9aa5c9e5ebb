"""AdamW and its learning rate. The rate is a function of the step, so a schedule has no state to lose."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import torch

from orchestrator.recipe import Recipe
from trainers.train.anatomy import whole_shape
from trainers.train.moments import Moments, WideMoments
from trainers.train.narrow_moments import NarrowMoments

_WARMUP_SHARE = 0.03


@dataclass(frozen=True)
class Schedule:
    """The curves of transformers' schedules of the same names."""

    kind: str
    peak: float
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, recipe: Recipe, total_steps: int) -> "Schedule":
        train = recipe.train
        warmup_steps = int(_WARMUP_SHARE * total_steps) if train.warmup_steps is None else train.warmup_steps
        if train.warmup_ratio is not None:  # As a float, 0.07 of 100 steps would round up to 8.
            warmup_steps = math.ceil(Fraction(str(train.warmup_ratio)) * total_steps)
        return cls(train.schedule, train.learning_rate or recipe.training.learning_rate, warmup_steps, total_steps)

    def rate(self, step: int) -> float:
        """Steps count from 1."""
        done = step - 1
        if done < self.warmup_steps:
            return self.peak * done / self.warmup_steps
        progress = (done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak * shares[self.kind]


def make_adamw(parameters: Iterable[torch.nn.Parameter], recipe: Recipe) -> Moments:
    by_decay: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in parameters:
        is_matrix = len(whole_shape(parameter)) > 1
        by_decay.setdefault(recipe.train.weight_decay if is_matrix else 0.0, []).append(parameter)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    # From random weights, gradients change quickly; the shorter memory is the usual guard against loss spikes.
    betas = (0.9, 0.95 if recipe.training.from_scratch else 0.999)
    return (NarrowMoments if recipe.train.optimizer == "adamw8bit" else WideMoments)(groups, betas)
