"""What a run has cost, from its records. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import RunSpec
from orchestrator.runs.records.options import Offer
from orchestrator.runs.records.state import Attempt, RunState
from orchestrator.units import HOURS_PER_MONTH


def machine_hours(machine: Machine, now: float) -> float:
    if machine.billed_from is None and not machine.may_exist:
        return 0.0
    return max(0.0, (machine.billed_until or now) - machine.began_at) / 3600


def machine_usd(machine: Machine, now: float) -> float:
    return machine_hours(machine, now) * machine.offer.usd_per_hour


def transfer_usd(attempt: Attempt) -> float:
    return attempt.beat.transfer_usd(attempt.option) if attempt.beat else 0.0


def all_transfers_usd(state: RunState) -> float:
    return sum(map(transfer_usd, (*state.attempts, *state.spares)), 0.0)


def storage_usd_per_hour(spec: RunSpec, state: RunState) -> float:
    checkpoint = spec.recipe.checkpoint
    gb = max((attempt.beat.checkpoint_bytes for attempt in state.attempts[-5:] if attempt.beat), default=0) / 1e9
    milestones = state.checkpoint_step // checkpoint.keep_every_steps if checkpoint.keep_every_steps else 0
    return gb * (checkpoint.keep + milestones) * spec.storage_usd_per_gb_month / HOURS_PER_MONTH


def storage_usd(spec: RunSpec, state: RunState, now: float) -> float:
    """Bytes and requests, up to the end of the run."""
    end = state.updated_at if state.finished else now
    worker_hours = sum(machine_hours(machine, now) for machine in state.machines if machine.role == "worker")
    kept_usd = storage_usd_per_hour(spec, state) * max(0.0, end - spec.created_at) / 3600
    return kept_usd + worker_hours * spec.requests_usd_per_hour


def spent_usd(spec: RunSpec, state: RunState, now: float) -> float:
    compute_usd = sum(machine_usd(machine, now) for machine in state.machines)
    return compute_usd + all_transfers_usd(state) + storage_usd(spec, state, now)


@dataclass(frozen=True)
class Bill:
    setup_usd: float  # Machine time outside training steps: boot, downloads, restore, export, teardown.
    useful_usd: float
    redone_usd: float
    supervisor_usd: float
    storage_usd: float
    transfer_usd: float
    steps: int
    tokens: int  # In the steps that were kept.
    on_demand_usd: float | None  # The same work on-demand, set up once and never interrupted.

    @property
    def parts(self) -> dict[str, float]:
        return {
            "set-up": self.setup_usd,
            "useful work": self.useful_usd,
            "redone work": self.redone_usd,
            "supervisor": self.supervisor_usd,
            "storage": self.storage_usd,
            "transfer": self.transfer_usd,
        }

    @property
    def total_usd(self) -> float:
        return sum(self.parts.values())

    @property
    def usd_per_step(self) -> float | None:
        return self.total_usd / self.steps if self.steps else None

    @property
    def usd_per_million_tokens(self) -> float | None:
        return self.total_usd / self.tokens * 1e6 if self.tokens else None

    @property
    def saving_usd(self) -> float | None:
        return None if self.on_demand_usd is None else self.on_demand_usd - self.total_usd


def bill(spec: RunSpec, state: RunState, now: float) -> Bill:
    useful = redone = tokens = 0.0
    on_demand: float | None = 0.0
    machines = {machine.name: machine for machine in state.machines}
    worked = list(_worked(state))
    for attempt, hours, kept in worked:
        machine = machines.get(attempt.machine)
        offer = machine.offer if machine else attempt.option.offer
        rate = offer.usd_per_hour
        useful += hours * kept * rate
        redone += hours * (1 - kept) * rate
        tokens += kept * (attempt.beat.tokens if attempt.beat else 0)
        setup_hours = max(0.0, machine_usd(machine, now) / rate - hours) if machine and rate else 0.0
        twin = _on_demand_usd_per_hour(spec, offer)
        if on_demand is None or twin is None:
            on_demand = None
        else:
            on_demand += twin * (hours * kept + (setup_hours if attempt is worked[0][0] else 0.0))
    by_role = {
        role: sum(machine_usd(machine, now) for machine in state.machines if machine.role == role)
        for role in ("worker", "supervisor")
    }
    # A worker's clock may run a little ahead of the times at which its machine was billed.
    scale = min(1.0, by_role["worker"] / (useful + redone)) if useful + redone else 1.0
    storage, transfer = storage_usd(spec, state, now), all_transfers_usd(state)
    return Bill(
        setup_usd=max(0.0, by_role["worker"] - useful - redone),
        useful_usd=useful * scale,
        redone_usd=redone * scale,
        supervisor_usd=by_role["supervisor"],
        storage_usd=storage,
        transfer_usd=transfer,
        steps=state.step,
        tokens=round(tokens),
        on_demand_usd=on_demand + storage + transfer if worked and on_demand is not None else None,
    )


def _worked(state: RunState) -> Iterator[tuple[Attempt, float, float]]:
    """Each attempt that trained, last first, with its hours of training and the share of them that was kept."""
    survives: float = float("inf")
    for attempt in reversed(state.attempts):
        beat = attempt.beat
        if not beat or beat.training_since is None:
            continue
        whole = attempt.ended in (None, "succeeded")
        if not whole:
            survives = survives if survives != float("inf") else state.checkpoint_step
        steps = attempt.step - attempt.from_step
        kept = max(0.0, min(attempt.step, survives) - attempt.from_step) / steps if steps else float(whole)
        yield attempt, max(0.0, (beat.stepped_at or beat.at) - beat.training_since) / 3600, kept
        survives = min(survives, attempt.from_step)


def _on_demand_usd_per_hour(spec: RunSpec, offer: Offer) -> float | None:
    if not offer.spot:
        return offer.usd_per_hour
    alike = [
        (other.provider != offer.provider, other.usd_per_hour)
        for other in (option.offer for option in spec.options)
        if not other.spot and (other.gpu, other.gpu_count, other.nodes) == (offer.gpu, offer.gpu_count, offer.nodes)
    ]
    return min(alike)[1] if alike else None
