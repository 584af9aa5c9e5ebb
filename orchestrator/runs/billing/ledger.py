"""Computes what a run has cost from its records, with no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.messages.units import HOURS_PER_MONTH
from orchestrator.runs.records.machines import Machine, PriceSpan
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState


def machine_hours(machine: Machine, now: float) -> float:
    """Returns the hours for which a machine has been billed, or may have been."""
    if machine.billed_from is None and not machine.may_exist:
        return 0.0
    return max(0.0, machine.allowance_time(machine.billed_until or now) - machine.began_at - machine.queued_s) / 3600


def machine_usd(machine: Machine, now: float) -> float:
    """Returns a machine's cost at the prices that held while it ran, with its disks and addresses."""
    return sum(hours * span.usd_per_hour for hours, span in priced_hours(machine, now)) + extras_usd(machine, now)


def extras_usd(machine: Machine, now: float) -> float:
    """Returns the cost of a machine's disks and addresses. A stopped machine's disk is billed until it is deleted."""
    hours, offer = machine_hours(machine, now), machine.offer
    disk_hours = max(hours, (machine.disk_until - machine.began_at) / 3600) if machine.disk_until else hours
    return hours * offer.address_usd_per_hour + disk_hours * offer.disk_usd_per_hour


def price_uncertainty_usd(machine: Machine, now: float) -> float:
    """Returns how much more than its recorded cost a machine can have cost, at prices that nobody read."""
    return sum(hours * (span.max_usd_per_hour - span.usd_per_hour) for hours, span in priced_hours(machine, now))


def priced_hours(machine: Machine, now: float) -> Iterator[tuple[float, PriceSpan]]:
    """Yields the billed hours in each of a machine's price spans, and last the hours since the latest reading."""
    since = machine.began_at
    end = since + machine_hours(machine, now) * 3600
    for span in machine.price_spans:
        if (until := min(span.until, end)) > since:
            yield (until - since) / 3600, span
            since = until
    if end > since:
        rates = {"usd_per_hour": machine.offer.usd_per_hour, "max_usd_per_hour": machine.max_usd_per_hour}
        yield (end - since) / 3600, PriceSpan(until=end, watched=False, **rates)


def transfer_usd(attempt: Attempt) -> float:
    return attempt.heartbeat.transfer_usd(attempt.candidate) if attempt.heartbeat else 0.0


def soft_delete_usd(attempt: Attempt) -> float:
    """Returns the part of `transfer_usd` that the store will charge as storage, once those uploads are deleted."""
    return (
        attempt.heartbeat.uploaded_bytes / 1e9 * attempt.candidate.soft_delete_usd_per_gb if attempt.heartbeat else 0.0
    )


def all_transfers_usd(state: RunState) -> float:
    """Returns the cost of all of a run's transfers, without the soft deletion that `storage_usd` counts."""
    return sum(
        (transfer_usd(attempt) - soft_delete_usd(attempt) for attempt in (*state.attempts, *state.standbys)), 0.0
    )


def storage_usd_per_hour(spec: RunSpec, state: RunState) -> float:
    """Returns the hourly cost of storing the run's inputs and the checkpoints that it keeps."""
    checkpoint = spec.recipe.checkpoint
    gb = (
        max((attempt.heartbeat.checkpoint_bytes for attempt in state.attempts[-5:] if attempt.heartbeat), default=0)
        / 1e9
    )
    milestones = state.checkpoint_step // checkpoint.keep_every_steps if checkpoint.keep_every_steps else 0
    has_best = bool(spec.data and spec.data.eval_sequences and spec.recipe.train.eval_every_steps)
    inputs_gb = max((attempt.candidate.inputs_gb for attempt in state.attempts[-5:]), default=0.0)
    kept = checkpoint.keep + milestones + has_best + spec.recipe.train.cools_down  # A cooldown's start is kept too.
    return (gb * kept + inputs_gb) * spec.storage_usd_per_gb_month / HOURS_PER_MONTH


def storage_usd(spec: RunSpec, state: RunState, now: float) -> float:
    """Returns the cost of bytes and requests up to the end of the run, and of the soft deletion of its uploads."""
    end = state.updated_at if state.finished else now
    worker_hours = sum(machine_hours(machine, now) for machine in state.machines if machine.role == "worker")
    kept_usd = storage_usd_per_hour(spec, state) * max(0.0, end - spec.created_at) / 3600
    deleted_usd = sum(map(soft_delete_usd, (*state.attempts, *state.standbys)))
    return kept_usd + deleted_usd + worker_hours * spec.requests_usd_per_hour


def spent_usd(spec: RunSpec, state: RunState, now: float) -> float:
    compute_usd = sum(machine_usd(machine, now) for machine in state.machines)
    return compute_usd + all_transfers_usd(state) + storage_usd(spec, state, now)


@dataclass(frozen=True)
class Bill:
    """A run's cost, split by what the money was spent on."""

    setup_usd: float  # This is machine time outside training steps: boot, downloads, restore, export and teardown.
    useful_usd: float
    redone_usd: float  # This paid for steps that were lost and had to be trained again.
    supervisor_usd: float
    storage_usd: float
    transfer_usd: float
    steps: int
    tokens: int  # Only the steps that were kept count.
    on_demand_usd: float | None  # The same work would cost this on-demand, set up once and never interrupted.
    disks_and_addresses_usd: float  # This is already included in the first four fields.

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
    useful_usd = redone_usd = tokens = 0.0
    on_demand_usd: float | None = 0.0
    machines = {machine.name: machine for machine in state.machines}
    trained = list(_training_time_by_attempt(state))
    for attempt, hours, kept_share in trained:
        machine = machines.get(attempt.machine)
        offer = machine.offer if machine else attempt.candidate.offer
        billed_hours = machine_hours(machine, now) if machine else 0.0
        rate = machine_usd(machine, now) / billed_hours if machine and billed_hours else offer.total_usd_per_hour
        useful_usd += hours * kept_share * rate
        redone_usd += hours * (1 - kept_share) * rate
        tokens += kept_share * (attempt.heartbeat.tokens if attempt.heartbeat else 0)
        setup_hours = max(0.0, billed_hours - hours)
        on_demand_rate = _on_demand_usd_per_hour(spec, offer)
        if on_demand_usd is None or on_demand_rate is None:
            on_demand_usd = None
        else:
            on_demand_usd += (on_demand_rate + offer.extras_usd_per_hour) * (
                hours * kept_share + (setup_hours if attempt is trained[0][0] else 0.0)
            )
    usd_by_role = {
        role: sum(machine_usd(machine, now) for machine in state.machines if machine.role == role)
        for role in ("worker", "supervisor")
    }
    # A worker's clock may run a little ahead of the times at which its machine was billed.
    scale = min(1.0, usd_by_role["worker"] / (useful_usd + redone_usd)) if useful_usd + redone_usd else 1.0
    stored_usd, transfers_usd = storage_usd(spec, state, now), all_transfers_usd(state)
    return Bill(
        setup_usd=max(0.0, usd_by_role["worker"] - useful_usd - redone_usd),
        useful_usd=useful_usd * scale,
        redone_usd=redone_usd * scale,
        supervisor_usd=usd_by_role["supervisor"],
        storage_usd=stored_usd,
        transfer_usd=transfers_usd,
        steps=state.step,
        tokens=round(tokens),
        on_demand_usd=on_demand_usd + stored_usd + transfers_usd if trained and on_demand_usd is not None else None,
        disks_and_addresses_usd=sum((extras_usd(machine, now) for machine in state.machines), 0.0),
    )


def _training_time_by_attempt(state: RunState) -> Iterator[tuple[Attempt, float, float]]:
    """Yields each attempt that trained, latest first, with its hours of training and the share that was kept."""
    last_kept_step: float = float("inf")
    for attempt in reversed(state.attempts):
        heartbeat = attempt.heartbeat
        if not heartbeat or heartbeat.training_since is None:
            continue
        lost_nothing = attempt.ended in (None, "succeeded")
        if not lost_nothing:
            last_kept_step = last_kept_step if last_kept_step != float("inf") else state.checkpoint_step
        steps = attempt.step - attempt.from_step
        kept_share = (
            max(0.0, min(attempt.step, last_kept_step) - attempt.from_step) / steps if steps else float(lost_nothing)
        )
        yield attempt, max(0.0, (heartbeat.stepped_at or heartbeat.at) - heartbeat.training_since) / 3600, kept_share
        last_kept_step = min(last_kept_step, attempt.from_step)


def _on_demand_usd_per_hour(spec: RunSpec, offer: Offer) -> float | None:
    """Returns the lowest planned on-demand price for the same GPUs, preferring the offer's own provider."""
    if not offer.spot:
        return offer.usd_per_hour
    alike = [
        (other.provider != offer.provider, other.usd_per_hour)
        for other in (candidate.offer for candidate in spec.candidates)
        if not other.spot and (other.gpu, other.gpu_count, other.nodes) == (offer.gpu, offer.gpu_count, offer.nodes)
    ]
    return min(alike)[1] if alike else None
