"""Writes runs and sweeps that never ran to a store, in the records that real ones leave."""

import numpy as np

from orchestrator.experiments.sweep.records import Sweep, Trial
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.clock import Clock
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys, SweepKeys, attempt_id
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, Event
from orchestrator.runs.streams.chunks import StreamWriter
from orchestrator.runs.streams.metrics import MetricsWriter

START = 1_790_000_000.0
SETUP_S = 360
STAGES = {"starting": 20, "downloading": 30, "restoring": 10, "first_step": 5}
CANDIDATES = [
    Candidate(offer=Offer(provider=provider, gpu="H100", gpu_count=1, spot=spot, usd_per_hour=price), gpu_gib=80)
    for provider, spot, price in (("runpod", True, 1.5), ("aws", True, 1.8), ("lambda", False, 3.0))
]


def write_run(store, name="run", steps=1000, *, verdict="succeeded", message="", log="step 1\n", floor=1.0, **recipe):
    """Writes a run of three attempts and three hours of steps, whose loss falls towards `floor`.

    The first two attempts are preempted, and each loses 2% of the steps.
    """
    recipe = Recipe(**{"name": name, "model": "owner/model", "method": "lora"} | recipe)
    spec = RunSpec(
        recipe=recipe,
        created_at=START,
        orch_version="0",
        total_steps=steps,
        candidates=CANDIDATES,
        budget_usd=12,
        group=name.partition("-trial-")[0] if "-trial-" in name else None,
    )
    codec.write(store, RunKeys(name).spec, spec)
    now, tenth = START, steps // 10
    spans = [(0, 3 * tenth + steps // 50), (3 * tenth, 7 * tenth + steps // 50), (7 * tenth, steps)]
    with Lease(store, name, Clock()) as lease:
        journal = Journal(lease)
        for number, (candidate, (first, last)) in enumerate(zip(CANDIDATES, spans, strict=True), 1):
            keys, end = AttemptKeys(name, attempt_id(number, "aaaaaa")), now + SETUP_S + (last - first) / steps * 10800
            _write_metrics(store, keys, np.arange(first + 1, last + 1), steps, now + SETUP_S, end, floor)
            logs = StreamWriter(store, keys.logs)
            logs.append(log.encode())
            logs.flush()
            live = number == 3 and verdict is None
            heartbeat = Heartbeat(
                count=1, at=end, started_at=now, training_since=now + SETUP_S, stepped_at=end, step=last
            )
            heartbeat = heartbeat.replace(stages=STAGES | {"installing": 15 * number})
            attempt = Attempt(
                id=keys.attempt, machine=f"m{number}", candidate=candidate, started_at=now, from_step=first
            )
            attempt = attempt.replace(heartbeat=heartbeat.replace(loss=floor + 0.1, tokens=(last - first) * 8000))
            machine = Machine(
                name=f"m{number}", offer=candidate.offer, requested_at=now, billed_from=now, answered=True
            )
            if not live:
                attempt = attempt.replace(ended="preempted" if number < 3 else verdict, ended_at=end)
                machine = machine.replace(billed_until=end, gone_at=end)
            journal.record(Event(state="running", attempt=attempt, machine=machine))
            for step in range(first + tenth, last + 1, tenth):
                journal.record(Event(checkpoint_step=step, text=f"Checkpoint at step {step:,}."))
            now = end + 120
        if verdict:
            journal.record(Event(state=verdict, verdict=verdict, text=message))
    codec.write(store, RunKeys(name).summary, journal.state.replace(updated_at=end))


def _write_metrics(store, keys, step, steps, start, end, floor):
    random, at = np.random.default_rng(int(step[0])), np.linspace(start, end, len(step))
    trend = floor + 1.6 * np.exp(-6 * step / steps)
    table = np.full((len(step), 10), np.nan)
    table[:, 0], table[:, 1], table[:, 2] = step, at, trend + random.normal(0, 0.04, len(step))
    table[:, 3] = 2e-4 * np.minimum(step / steps * 30, (1 + np.cos(np.pi * step / steps)) / 2)
    table[:, 6] = random.normal(9000, 200, len(step))
    table[:, 9] = np.where(step % (steps // 10) == 0, trend + 0.06, np.nan)
    stream = StreamWriter(store, keys.metrics + "steps/")
    for part in np.array_split(table, len(table) // 25_000 + 1):
        stream.append(part.tobytes())
        stream.flush()
    writer = MetricsWriter(store, keys)
    for moment in np.arange(start, end, 20):
        writer.add_gpu(moment, 0, {"utilization_percent": random.uniform(88, 99), "memory_gib": 61.5})
    writer.flush()


def write_sweep(store, name="search"):
    """Writes a sweep of four trials, of which the second is the best and the last never started."""
    settings = [("1e-4", "linear", 1.3), ("1e-3", "cosine", 1.0), ("1e-2", "<b>x</b>", 1.8), ("1e-1", "cosine", None)]
    trials = []
    for number, (rate, schedule, floor) in enumerate(settings, 1):
        values = {"train.learning_rate": rate, "train.schedule": schedule}
        trials.append(Trial(run=f"{name}-trial-{number}", values=values))
        if floor:
            write_run(store, trials[-1].run, 100, floor=floor)
    recipe = Recipe(name=name, model="owner/model", method="lora")
    codec.write(store, SweepKeys(name).record, Sweep(recipe=recipe, local=False, trials=trials, budget_usd=40))
