"""Estimates the job's cost on one offer: compute, set-up, rework, evaluation, disks, transfers and storage."""

import math
from dataclasses import dataclass

from orchestrator.checkpoints import intervals
from orchestrator.messages.units import HOURS_PER_MONTH
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.planning.performance.evaluation import evaluation_s
from orchestrator.planning.performance.fit import Fit
from orchestrator.planning.performance.memory import disk_gb
from orchestrator.planning.performance.speed import Cluster
from orchestrator.pricing.disks import with_disk
from orchestrator.runs.records.cooldown import Cause
from orchestrator.runs.records.offers import Candidate, ExecutionConfig, Fallback, Offer
from orchestrator.system.gpus import Gpu

BOOT_S = 300.0  # Provisioning, installing and loading take this long, unless the store's earlier runs show otherwise.
SPOT_PREEMPTIONS_PER_HOUR = 0.1  # This is assumed unless the store's earlier runs show otherwise.
_FAILURES_PER_HOUR = 0.005  # On-demand machines break too, which is the reason to save there.
_LEAST_NETWORK_GB_S, _NETWORK_GB_S_PER_GPU = 0.2, 0.1  # These are speeds between a machine and the store.
_COMMAND_SAVES_EVERY_S = 900.0
_COMMAND_DISK_GB = 100
# The real time of the work should lie between these multiples of the estimate.
_ESTIMATED_RANGE, _MEASURED_RANGE, _SEVERAL_NODES_RANGE = (0.8, 1.4), (0.95, 1.1), (0.8, 2.0)
# Sampled answers may be far shorter than their limit, and change as the model learns. Rewards take time too.
_ANSWERS_RANGE = (0.25, 1.25)
_VLLM_START_S = 300.0


@dataclass(frozen=True)
class Performance:
    """How one kind of machine does the job, at whatever price."""

    gpu: Gpu | None
    fit: Fit | None  # This is None for a `command`.
    hours: float  # This covers the training steps and the held-out evaluations.
    tokens_per_second: float | None = None
    measured: bool = False
    correction: float = 1.0  # This is the measured time over the modelled time, on a machine with the same GPU.
    buffered_share: float = 1.0  # This share of a checkpoint fits in spare RAM, and so uploads in the background.
    fallbacks: tuple[Fallback, ...] = ()
    least_link_gb_s: float = 0.0
    cluster: Cluster | None = None


@dataclass(frozen=True)
class Saves:
    """The checkpoints that a run is expected to save."""

    count: float
    upload_s: float  # Uploading one checkpoint takes this long.
    stall_s: float  # Each save pauses training for this long.
    interval_s: float


@dataclass(frozen=True)
class Estimate:
    """A candidate, and the figures from which its cost was worked out."""

    candidate: Candidate
    performance: Performance
    saves: Saves
    egress_usd: float
    restores_usd: float
    storage_usd: float
    data_spread: tuple[float, float] = (1.0, 1.0)
    boot_s: float = BOOT_S
    soft_delete_usd: float = 0.0
    steps: int = 0
    ends_by: Cause = "steps"  # Under `train.steps: auto`, this limit decides the steps on this machine.

    @property
    def parts_usd(self) -> dict[str, float]:
        candidate, rate = self.candidate, self.candidate.offer.usd_per_hour
        return {
            "compute": rate * candidate.work_hours,
            "setup": rate * candidate.setup_hours,
            "rework": rate * candidate.work_hours * candidate.rework_share,
            "evaluation": rate * candidate.evaluation_hours,
            "disks": candidate.offer.disk_usd_per_hour * candidate.hours(),
            "addresses": candidate.offer.address_usd_per_hour * candidate.hours(),
            "checkpoint_egress": self.egress_usd,
            "downloads": candidate.fixed_usd + self.restores_usd,
            "storage": self.storage_usd + self.soft_delete_usd,
        }

    @property
    def spread(self) -> tuple[float, float]:
        """The multiples between which the real work should lie, to pass to `Candidate.hours` and `total_usd`."""
        low, high = _SEVERAL_NODES_RANGE if self.candidate.offer.nodes > 1 else _ESTIMATED_RANGE
        if self.candidate.measured and self.performance.fit:  # A command's hours are still its author's guess.
            low, high = _MEASURED_RANGE
        if self.performance.fit and self.performance.fit.work.sampling:
            low, high = low * _ANSWERS_RANGE[0], high * _ANSWERS_RANGE[1]
        return low * self.data_spread[0], high * self.data_spread[1]


def estimate(
    job: JobProfile,
    offer: Offer,
    performance: Performance,
    site: StoreSite,
    observed_rate: float | None,
    boot_s: float = BOOT_S,
) -> Estimate:
    """Prices the job on one offer. `observed_rate` is the preemptions per hour of earlier runs on such a machine."""
    work, gpu, fit = job.work, performance.gpu, performance.fit
    checkpoint_gb, export_gb = (work.checkpoint_bytes / 1e9, work.export_bytes / 1e9) if work else (0.0, 0.0)
    up_usd_per_gb, down_usd_per_gb = site.rates(offer)
    interruptions_per_hour = _FAILURES_PER_HOUR * offer.nodes
    if offer.spot:
        interruptions_per_hour = max(
            interruptions_per_hour, SPOT_PREEMPTIONS_PER_HOUR * offer.nodes if observed_rate is None else observed_rate
        )
    merged_bytes = work.base_bytes if work and job.recipe.merges_adapter else 0
    compute = job.recipe.compute
    planned_gb = compute.disk_gb or (disk_gb(work, job.upload_bytes + merged_bytes) if work else _COMMAND_DISK_GB)
    candidate = Candidate(
        offer=with_disk(offer, planned_gb, compute),
        execution=fit.execution if fit else ExecutionConfig(),
        upload_usd_per_gb=up_usd_per_gb,
        download_usd_per_gb=down_usd_per_gb,
        soft_delete_usd_per_gb=site.soft_delete_usd_per_gb,
        checkpoint_gb=checkpoint_gb,
        inputs_gb=_inputs_gb(job, offer, site),
        evaluation_hours=_evaluation_hours(job, offer, gpu),
        preemptions_per_hour=interruptions_per_hour,
        tokens_per_second=performance.tokens_per_second,
        peak_gib_per_gpu=fit.memory.total_gib if fit else None,
        gpu_gib=gpu.memory_gib if gpu else 0.0,
        disk_gb=planned_gb,
        measured=performance.measured,
        fallbacks=performance.fallbacks,
        least_link_gb_s=performance.least_link_gb_s,
    )
    saves = _saves(job, candidate, performance)
    hours = performance.hours + max(0.0, saves.count - 1) * saves.stall_s / 3600
    # A first start ends with a last save, and a restart begins with a restore: either moves one checkpoint.
    setup_s = (
        boot_s
        + saves.upload_s
        + (export_gb + ((work.base_bytes + work.teacher_bytes) / 1e9 if work else 0)) / _network_gb_s(offer)
    )
    setup_s += _VLLM_START_S * bool(work and work.sampling and work.sampling.uses_vllm)
    start_usd = candidate.transfer_usd(down_gb=job.upload_bytes / 1e9 * offer.nodes)
    saved_gb = saves.count * checkpoint_gb
    egress_usd, soft_delete_usd = saved_gb * up_usd_per_gb, saved_gb * site.soft_delete_usd_per_gb
    restores_usd = (
        interruptions_per_hour * hours * (candidate.transfer_usd(down_gb=checkpoint_gb) + start_usd)
        if offer.spot
        else 0.0
    )
    stored_gb = _stored_checkpoints(job, saves.count) * checkpoint_gb + candidate.inputs_gb
    storage_usd = (stored_gb * site.storage_usd_per_gb_month / HOURS_PER_MONTH + site.requests_usd_per_hour) * hours
    candidate = candidate.replace(
        work_hours=hours,
        setup_hours=setup_s / 3600,
        rework_share=_rework_share(interruptions_per_hour, saves.interval_s, setup_s + saves.upload_s)
        if offer.spot
        else 0.0,
        overhead_usd_per_hour=(egress_usd + restores_usd + storage_usd + soft_delete_usd) / hours,
        fixed_usd=start_usd + export_gb * (up_usd_per_gb + site.egress_usd_per_gb),
    )
    return Estimate(
        candidate,
        performance,
        saves,
        egress_usd,
        restores_usd,
        storage_usd,
        job.data_spread,
        boot_s,
        soft_delete_usd,
        job.steps,
    )


def _evaluation_hours(job: JobProfile, offer: Offer, gpu: Gpu | None) -> float:
    """Returns the time of the `eval` section. A run on several nodes skips it, since the other nodes would sit idle."""
    if not (job.work and gpu and job.recipe.wants_evaluation and offer.nodes == 1):
        return 0.0
    return evaluation_s(job.recipe.eval, job.evaluation_prompts, job.work, gpu) / 3600


def _inputs_gb(job: JobProfile, offer: Offer, site: StoreSite) -> float:
    """Returns the GB that the store holds for the run beside checkpoints.

    A spot machine near an S3 bucket also keeps an adapter's base model there, for the machines that replace it.
    """
    work, is_near = job.work, site.kind == "s3" and not site.rates(offer)[1]
    keeps_base = work and work.training.adapter and offer.spot and is_near and job.upload_bytes < work.base_bytes
    return (job.upload_bytes + (work.base_bytes if work and keeps_base else 0)) / 1e9


def _network_gb_s(offer: Offer) -> float:
    return max(_LEAST_NETWORK_GB_S, _NETWORK_GB_S_PER_GPU * offer.gpu_count)


def _saves(job: JobProfile, candidate: Candidate, performance: Performance) -> Saves:
    offer, gb, run_s = candidate.offer, candidate.checkpoint_gb, performance.hours * 3600
    upload_s, gpu = gb / offer.nodes / _network_gb_s(offer), performance.gpu
    copy_s = gb / (offer.gpu_count * offer.nodes) / gpu.pcie_gb_s if gpu else 0.0
    stall_s = copy_s + upload_s * (1 - performance.buffered_share)
    auto_s, step_s, epoch_s = _COMMAND_SAVES_EVERY_S, None, None
    if job.work:
        auto_s, step_s = intervals.best_interval_s(candidate, stall_s=stall_s, save_s=upload_s), run_s / job.steps
        epochs = job.steps * job.recipe.batch_size / max(1, job.data.sequences) if job.data else job.recipe.train.epochs
        epoch_s = run_s / (epochs or 1)
    interval_s = intervals.interval_s(job.recipe.checkpoint, auto_s, step_s=step_s, epoch_s=epoch_s)
    # The trainer skips a save while the last one is still on its way.
    interval_s = min(max(interval_s, step_s or 0.0, upload_s - stall_s), run_s)
    return Saves(min(run_s / interval_s + job.best_step_saves, job.steps or math.inf), upload_s, stall_s, interval_s)


def _stored_checkpoints(job: JobProfile, saves: float) -> float:
    """Returns how many checkpoints the store holds, on average over the run."""
    rules = job.recipe.checkpoint
    milestones = job.steps / rules.keep_every_steps / 2 if rules.keep_every_steps else 0.0
    return min(rules.keep + bool(job.best_step_saves) + job.recipe.train.cools_down, saves) + milestones


def _rework_share(preemptions_per_hour: float, interval_s: float, restart_s: float) -> float:
    """Returns the expected extra time on spot, as a share of the work.

    Preemptions come at random, and each loses the work since the last save and costs a restart.
    """
    preemptions_per_s = preemptions_per_hour / 3600
    # With over 20 preemptions between two saves, the job never ends anyway.
    per_interval = min(max(preemptions_per_s * interval_s, 1e-9), 20.0)
    return math.expm1(per_interval) / per_interval * (1 + preemptions_per_s * restart_s) - 1
