"""Small builders for the observations that the policy decides on."""

from orchestrator.policy.observation import Liveness, Observation
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, ExecutionConfig, Offer
from orchestrator.runs.records.refusals import RefusedLaunch
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, Event, RunState

NOW = 1_000_000.0


def candidate(provider="a", zone="z1", *, spot=True, price=1.0, hours=4.0, gib=24.0, micro=8, region="", **fields):
    offer = Offer(
        provider=provider, region=region, zone=zone, gpu=f"G{gib:g}", gpu_count=1, spot=spot, usd_per_hour=price
    )
    execution = ExecutionConfig(micro_batch_size=micro, precision="bf16")
    return Candidate(offer=offer, execution=execution, work_hours=hours, gpu_gib=gib, **fields)


SPOT, SPOT_NEXT_DOOR, SPOT_ELSEWHERE = candidate(), candidate(zone="z2", price=1.1), candidate("b", price=1.5)
ON_DEMAND, BIG = candidate(spot=False, price=2.0), candidate("b", spot=False, price=4.0, gib=80)
CANDIDATES = (SPOT, SPOT_NEXT_DOOR, SPOT_ELSEWHERE, ON_DEMAND, BIG)


def spec(candidates=CANDIDATES, budget_usd=100.0, **recipe):
    recipe = Recipe(name="run", **recipe)
    return RunSpec(
        recipe=recipe,
        created_at=NOW - 7200,
        orch_version="0",
        total_steps=1000,
        candidates=candidates,
        budget_usd=budget_usd,
    )


def heartbeat(**fields):
    defaults = {"count": 1, "at": NOW, "started_at": NOW - 500, "training_since": NOW - 400, "cuts": 0}
    return Heartbeat(**defaults | fields)


def attempt(number, candidate, ended=None, *, gone=True, expires_at=NOW + 500_000, **fields):
    """Returns the event of an attempt that began ten minutes ago. If it has ended, its machine is gone by default."""
    machine = Machine(
        name=f"m{number}",
        offer=candidate.offer,
        requested_at=NOW - 600,
        billed_from=NOW - 600,
        answered=True,
        expires_at=expires_at,
    )
    if ended and gone:
        machine = machine.replace(billed_until=NOW, gone_at=NOW)
    fields = {"started_at": NOW - 600, "ended": ended, "ended_at": NOW - 1 if ended else None} | fields
    return Event(
        attempt=Attempt(id=f"{number:06d}-t", machine=machine.name, candidate=candidate, **fields), machine=machine
    )


def refused(candidate, kind="capacity", at=NOW - 0.5, scope=None):
    """Returns the event of a launch that the provider refused."""
    return Event(refused=RefusedLaunch(offer=candidate.offer, kind=kind, at=at, message=f"{kind}!", scope=scope))


def state(*events):
    """Returns the state that these events lead to."""
    folded = RunState(run="run")
    for event in events:
        folded = folded.apply(event.replace(at=event.at or NOW))
    return folded


def observation(*events, run=None, now=NOW, **fields):
    fields.setdefault("liveness", Liveness(heard_at=now, progressed_at=now, answered_at=now))
    return Observation(spec=run or spec(), state=state(*events), now=now, **fields)
