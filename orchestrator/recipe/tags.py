"""Tags that say what a recipe key affects. Each field of the schema carries some, and no other module lists keys."""

from enum import Flag, auto


class Affects(Flag):
    WEIGHTS = auto()  # The key decides what a checkpoint means, so a run cannot go on under another value.
    DATA = auto()  # The key decides the prepared tokens, so it cannot change during a run either.
    SPEED = auto()  # The key affects a step's time. Measured speeds are stored under these keys' values.
    # The key affects what a `command` does. Its measured speed is stored under these keys' values.
    SCRIPT = auto()
    WORK = auto()  # The key affects how much there is to train and to save, and so the plan.
    TUNING = auto()  # The key affects how training goes on from here, but nothing in the plan.
    MACHINE = auto()  # The key affects which machine is rented, or how it is set up.
    LIVE = auto()  # The key may change while a worker runs.
    SHARED = auto()  # The key has one value for all of a sweep's trials.
    SCALE = auto()  # The key decides what the held-out loss measures, so a sweep could not rank its values.
    # The key's other tags apply only once it is set, so that records from before the key existed still match.
    IF_SET = auto()


WEIGHTS, DATA, SPEED, SCRIPT, WORK, TUNING, MACHINE, LIVE, SHARED, SCALE, IF_SET = Affects
