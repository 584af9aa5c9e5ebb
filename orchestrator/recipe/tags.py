"""What a recipe key affects. Each field of the schema carries these, and no other module lists keys."""

from enum import Flag, auto


class Affects(Flag):
    WEIGHTS = auto()  # What a checkpoint means, so a run cannot go on under another value.
    DATA = auto()  # The prepared tokens. That fixes it for a run too.
    SPEED = auto()  # A step's time. A measured speed is stored under these keys' values.
    SCRIPT = auto()  # What a `command` does. Its measured speed is stored under these.
    WORK = auto()  # What there is to do and to save, and so the plan.
    TUNING = auto()  # How training goes on from here, and nothing that is planned.
    MACHINE = auto()  # Which machine is rented, or how it is set up.
    LIVE = auto()  # It may change while a worker runs.
    SHARED = auto()  # It has one value for all of a sweep's trials.
    IF_SET = auto()  # Its other tags apply once it is set, so that what was stored without the key still counts.


WEIGHTS, DATA, SPEED, SCRIPT, WORK, TUNING, MACHINE, LIVE, SHARED, IF_SET = Affects
