"""A machine's phase follows from its transitions, as the diagram in docs/architecture/supervisor.md draws them."""

import pytest

from orchestrator.cli.summary import activity
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.billing.ledger import machine_usd
from orchestrator.runs.records.machines import Machine, MachinePhase
from orchestrator.runs.records.offers import Candidate, Capabilities, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState
from orchestrator.runs.status import Status

OFFER = Offer(provider="cloud", gpu="L4", gpu_count=1, usd_per_hour=1.0)
NEW = Machine(name="m", offer=OFFER, requested_at=100)
RUNNING = NEW.created(110).launched(110)


@pytest.mark.parametrize(
    ("machine", "phase", "may_exist"),
    [
        (NEW, MachinePhase.REQUESTED, True),
        (NEW.created(110), MachinePhase.STARTING, True),
        (RUNNING, MachinePhase.RUNNING, True),
        (NEW.launch_failed(None), MachinePhase.REFUSED, False),
        (NEW.created(110).launch_failed(None), MachinePhase.RUNNING, True),
        (NEW.left_unconfirmed(400), MachinePhase.UNCONFIRMED, True),
        (NEW.left_unconfirmed(400).launched(110), MachinePhase.RUNNING, True),
        (NEW.release_begun(), MachinePhase.RELEASING, True),
        (NEW.launch_failed(None).release_begun(), MachinePhase.RELEASING, False),
        (RUNNING.release_begun().billing_ended(200), MachinePhase.RELEASING, True),
        (RUNNING.release_begun().billing_ended(200).confirmed_gone(210), MachinePhase.GONE, False),
        (RUNNING.transferred_to("next", 200), MachinePhase.TRANSFERRED, False),
        (RUNNING.taken_over(200), MachinePhase.RUNNING, True),
    ],
)
def test_each_transition_leads_to_its_phase(machine, phase, may_exist):
    assert (machine.phase, machine.may_exist) == (phase, may_exist)


def test_a_job_at_a_cluster_costs_nothing_and_uses_no_allowance_while_it_waits():
    offer = OFFER.replace(capabilities=Capabilities(queued=True))
    waiting = NEW.replace(offer=offer, queued_at=100, expires_at=2000, queue_reason="No room.").launched(100)
    assert (waiting.phase, machine_usd(waiting, 3700), waiting.has_expired(3700)) == (MachinePhase.QUEUED, 0, False)
    running = waiting.with_waits(1800, None)
    assert (running.phase, machine_usd(running, 3700), running.expires_at) == (MachinePhase.RUNNING, 0.5, 3800)
    assert machine_usd(running.with_waits(1800, 3700), 99_999) == 0.5
    attempt = Attempt(id="000001-a", machine="m", candidate=Candidate(offer=offer), started_at=100)
    spec = RunSpec(recipe=Recipe(name="job", command="true"), created_at=0, orch_version="0")
    status = Status(spec, RunState(run="job", attempts=(attempt,), machines=(waiting,)), 3700)
    assert status.to_json()["state"] == "queued" and activity(status).endswith(": No room")
