"""Estimates each zone's spot capacity from a history of launches, refusals and preemptions.

Capacity is available ("up") and unavailable ("down") in periods whose typical length is unknown: minutes, hours or
days. A zone is modelled as a hidden Markov chain whose state is (up or down, the mean length of its up periods, the
mean length of its down periods). Filtering the chain yields two known facts about spot with no rule for either: a
machine that has lasted will probably last, and one early preemption predicts another. Time is continuous, so
observations may come at any interval, and old ones fade by themselves.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SCALES_H = 4.0 ** np.arange(5) / 3  # These are the possible mean lengths of a period: 20 minutes to 3.5 days.
REDRAW = 0.7  # This is the chance that a new period draws a new mean length.
# A mean length is drawn with weight length ** -tail, so short periods outnumber long ones.
UP_TAIL, DOWN_TAIL = 0.3, 2 / 3

_N_SCALES = len(SCALES_H)
_UP = np.repeat([1.0, 0.0], _N_SCALES * _N_SCALES)  # This mask is 1 for the states in which the zone has capacity.
_MEAN_PERIOD_H = np.concatenate([np.repeat(SCALES_H, _N_SCALES), np.tile(SCALES_H, _N_SCALES)])
_SQUARINGS = 24
_FLOOR = 1e-18
_INSTANT_H = 1 / 3600


@dataclass(frozen=True, slots=True)
class Outlook:
    """The forecast for one zone over a horizon."""

    up_chance: float
    """The chance that there is capacity now."""
    lifetime_h: float
    """A machine's expected lifetime there if there is capacity now, limited to the horizon."""
    preemption_chance: float
    """The chance that such a machine is preempted within the horizon."""
    fresh_lifetime_h: float
    """The expected lifetime of a machine that is launched just as an outage ends."""
    return_chance: float
    """If there is no capacity now, the chance that there is some at the next decision."""
    down_share: float
    """The share of the horizon without capacity."""
    preemptions_per_h: float
    """Preemptions per hour of capacity, over the horizon."""


@dataclass(frozen=True, eq=False)
class Beliefs:
    """A probability for each hidden state (columns) of each zone (rows)."""

    weights: Floats

    @staticmethod
    def prior(zones: int) -> "Beliefs":
        """Returns the beliefs about zones of which nothing is known, which is the chain's stationary distribution."""
        return Beliefs(np.tile(_transition(1e4)[0], (zones, 1)))

    def after(self, hours: float, held: int | None = None) -> "Beliefs":
        """Returns the beliefs after `hours` have passed. `held` is a zone in which a spot machine ran all that time."""
        weights = self.weights @ _transition(hours)
        if held is not None:
            # The survival chance is relative to the longest mean, so that a lifetime of weeks does not underflow.
            survival = np.exp(hours / SCALES_H[-1] - hours / _MEAN_PERIOD_H)
            weights[held] = _condition(self.weights[held] * survival, _UP)
        return Beliefs(weights)

    def observe(self, zone: int, *, up: bool) -> "Beliefs":
        """Returns the beliefs after observing that `zone` has capacity now, or has none."""
        weights = self.weights.copy()
        # An instant passes first, since a preemption is seen just when the machine was last known alive.
        weights[zone] = _condition(weights[zone] @ _transition(_INSTANT_H), _UP if up else 1 - _UP)
        return Beliefs(weights)

    def outlooks(self, horizon_h: float, interval_h: float) -> list[Outlook]:
        """Returns each zone's forecast over the next `horizon_h`. The next decision comes after `interval_h`."""
        survival = np.exp(-horizon_h / _MEAN_PERIOD_H)
        lifetime_h = -_MEAN_PERIOD_H * np.expm1(-horizon_h / _MEAN_PERIOD_H)
        soon = self.weights @ _transition(_INSTANT_H)
        if_up, if_down = _condition(soon, _UP), _condition(soon, 1 - _UP)
        returned = (if_down @ _transition(interval_h)) * _UP
        return_chance = returned.sum(axis=1)
        # The horizon is rounded to a few per cent, so that the cached matrix can usually be reused.
        occupancy = self.weights @ _occupancy(round(8 * float(np.log2(horizon_h))))
        up_share = occupancy @ _UP
        columns = (
            self.weights @ _UP,
            if_up @ lifetime_h,
            1 - if_up @ survival,
            returned @ lifetime_h / return_chance,
            return_chance,
            1 - up_share,
            occupancy @ (_UP / _MEAN_PERIOD_H) / up_share,
        )
        return [Outlook(*row) for row in np.array(columns).T.tolist()]


def _condition(weights: Floats, mask: Floats) -> Floats:
    """Conditions the weights on the states in `mask`. The floor lets them recover from contradictory observations."""
    kept = (weights + _FLOOR) * mask
    result: Floats = kept / kept.sum(axis=-1, keepdims=True)
    return result


@cache
def _rates() -> Floats:
    """Returns the chain's generator matrix. States are ordered as (up, down) x mean up length x mean down length."""

    def next_scale(tail: float) -> Floats:
        drawn = SCALES_H**-tail
        result: Floats = (1 - REDRAW) * np.eye(_N_SCALES) + REDRAW * drawn / drawn.sum()
        return result

    zeros = np.zeros((_N_SCALES * _N_SCALES, _N_SCALES * _N_SCALES))
    jumps = np.block(
        [
            [zeros, np.kron(np.eye(_N_SCALES), next_scale(DOWN_TAIL))],
            [np.kron(next_scale(UP_TAIL), np.eye(_N_SCALES)), zeros],
        ]
    )
    rates: Floats = (jumps - np.eye(len(_UP))) / _MEAN_PERIOD_H[:, None]
    return rates


@lru_cache(maxsize=256)
def _transition(hours: float) -> Floats:
    """Returns the transition matrix exp(rates * hours), computed by repeated squaring."""
    step = np.eye(len(_UP)) + _rates() * (min(hours, 1e4) / 2**_SQUARINGS)
    return np.linalg.matrix_power(step, 2**_SQUARINGS)


@lru_cache(maxsize=256)
def _occupancy(eighth_octaves: int) -> Floats:
    """Returns, for each starting state, the share of the next 2 ** (eighth_octaves / 8) hours spent in each state."""
    doublings = 10
    step = _transition(2 ** (eighth_octaves / 8 - doublings))
    mean = step
    for _ in range(doublings):
        mean = (mean + mean @ step) / 2
        step = step @ step
    return mean
