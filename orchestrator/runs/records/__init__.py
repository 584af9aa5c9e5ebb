"""What a store holds of a run, as frozen values, and under which keys."""

# Gathered for orch's own modules. An `__all__` would make them part of the released surface.
from orchestrator.runs.records.identity import RunDeleted, find_spec, write_spec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, Pace, Presence
from orchestrator.runs.records.messages import (
    SPARE_WAITS_S,
    STEPS_TO_MEASURE,
    USUAL_SETUP,
    WARM_UP_STEPS,
    AttemptSpec,
    Cancel,
    Cause,
    DataInfo,
    Derived,
    Heartbeat,
    HoldsRecipe,
    ModelSetup,
    Orders,
    Outcome,
    OutcomeKind,
    Phase,
    Preparation,
    RunSpec,
    StopReason,
    find_attempt_spec,
    find_cancel,
    find_heartbeat,
)
from orchestrator.runs.records.options import (
    HOST,
    LOCAL,
    RENTED,
    THIS_COMPUTER,
    Fallback,
    Lodging,
    Offer,
    Option,
    Shape,
    Traits,
)
from orchestrator.runs.records.refusals import Refused, Scope
from orchestrator.runs.records.state import Act, Attempt, Ending, Event, RunState, Verdict
