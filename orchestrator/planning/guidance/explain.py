"""Lays out the arithmetic behind an estimate, as rows of a label, an amount and a reason."""

from collections.abc import Iterator
from dataclasses import astuple, fields

from orchestrator.messages.units import count, duration, size, usd
from orchestrator.planning.estimates.cost import Estimate
from orchestrator.planning.performance import sampling
from orchestrator.planning.performance.fit import Fit
from orchestrator.planning.performance.memory import GIB, RUNTIME_GIB, SLACK
from orchestrator.planning.performance.speed import SUSTAINED, Cluster, accumulation_steps
from orchestrator.planning.performance.workload import Workload
from orchestrator.planning.result import Plan
from orchestrator.pricing.disks import ordered_gb
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import Candidate
from orchestrator.system.gpus import Gpu

Row = tuple[str, str, str]


def explain(plan: Plan, estimate: Estimate) -> dict[str, list[Row]]:
    """Returns the rows of each section: memory, time and cost."""
    work, fit, gpu, sections = plan.job.work, estimate.performance.fit, estimate.performance.gpu, {}
    if work and fit and gpu:
        sections["Memory"] = list(_memory(work, fit, gpu, estimate.candidate))
        sections["Time"] = list(_time(work, estimate.steps, fit, gpu, estimate))
    return sections | {"Cost": list(_cost(plan, estimate))}


def describe_execution(work: Workload, candidate: Candidate) -> str:
    """Returns the candidate's execution config as one line for the user."""
    execution = candidate.execution
    layout = ParallelLayout.of(execution, candidate.offer.total_gpus)
    passes = accumulation_steps(work, execution, layout.ranks)
    parts = (
        f"micro-batch {execution.micro_batch_size}" + (f" x {passes} passes" if passes > 1 else ""),
        execution.precision,
        execution.activation_checkpointing and "activation checkpointing",
        execution.tiled_mlp and "tiled MLP",
        execution.activation_offload and "activation offload",
        layout.description,
    )
    return ", ".join(str(part) for part in parts if part)


def _memory(work: Workload, fit: Fit, gpu: Gpu, candidate: Candidate) -> Iterator[Row]:
    execution, layout, memory = fit.execution, fit.layout, fit.memory
    location = ", in host RAM" if layout.offloads_optimizer else ", sharded" if layout.shards_optimizer else ""
    reasons = {
        "weights": f"{count(work.model.params)} parameters{', 4-bit' if work.training.quantised else ''}"
        + (", sharded" if layout.shards_parameters else ""),
        "gradients": f"{count(work.trained_params)} trained{location}",
        "optimizer": f"AdamW in fp32{location}",
        "activations": f"{execution.micro_batch_size} x {work.seq_len // layout.context_parallel:,} tokens, "
        + f"{work.model.layers} layers"
        + (", recomputed" if execution.activation_checkpointing else "")
        + (" from host RAM" if execution.activation_offload else "")
        + (", in tiles" if execution.tiled_mlp else "")
        + (f", images of up to {work.images.counts.most_patches:,} patches" if work.images else ""),
        "logits": f"a vocabulary of {work.model.vocabulary:,}",
        "buffers": "weights being cast or gathered, gradients in transit",
        "sampling": " and ".join(_held_for_sampling(work)),
    }
    for part, gib in zip(fields(memory), astuple(memory), strict=True):
        if reasons[part.name]:
            yield part.name, f"{gib:,.2f} GiB", reasons[part.name]
    yield "peak", f"{memory.total_gib:,.2f} GiB", "on each GPU"
    if work.sampling:
        rows, cache = (
            size_of(work, execution, layout.ranks) for size_of in (sampling.rows_at_once, sampling.cache_bytes)
        )
        when = "within vLLM's part" if work.sampling.uses_vllm else "in place of the activations while it samples"
        yield "cache", f"{cache / GIB:,.2f} GiB", f"{rows:,} answers at once, {when}"
    margins = f"+{work.headroom:.0%} on activations, +{SLACK:.0%}, +{RUNTIME_GIB:g} for the runtime"
    yield "needed", f"{fit.needed_gib:,.2f} GiB", f"{margins}; has {gpu.memory_gib}"
    listed = f"; lists {candidate.offer.ram_gib:,.0f}" if candidate.offer.ram_gib else ""
    yield (
        "host RAM",
        f"{fit.ram_gib:,.0f} GiB",
        f"and {work.checkpoint_bytes / GIB / candidate.offer.nodes:,.1f} more to save without a pause{listed}",
    )
    yield "disk", f"{candidate.disk_gb:,} GB", "software, the base model, data and the export"


def _held_for_sampling(work: Workload) -> Iterator[str]:
    if work.teacher:
        yield f"a teacher of {count(work.teacher.params)} parameters"
    if work.sampling and work.sampling.uses_vllm:
        yield "vLLM, with its own weights and cache"


def _time(work: Workload, steps: int, fit: Fit, gpu: Gpu, estimate: Estimate) -> Iterator[Row]:
    offer, step, speed = estimate.candidate.offer, fit.step, estimate.performance
    cluster = speed.cluster or Cluster(gpu, offer.gpu_count, offer.nodes)
    rate = f"{gpu.attainable * SUSTAINED:.0%} of {gpu.name}'s {gpu.peak_tflops:,.0f} TFLOP/s"
    if work.sampling:
        sampler = "vLLM" if work.sampling.uses_vllm else "transformers"
        answers = f"{work.batch_size:,} answers of {work.sampling.new_tokens:,} tokens, by {sampler}"
        yield "sampling", f"{step.sampling:,.2f} s", answers
    if work.teacher:
        yield "teacher", f"{step.teacher:,.2f} s", "its forward pass over the answers"
    if images := work.images:
        shown = f"{images.counts.shown * images.share * work.batch_size:,.1f} images"
        yield "vision tower", f"{step.tower:,.2f} s", f"{shown}, {'learning' if images.learns else 'frozen'}"
    yield "matrices", f"{step.matrices:,.2f} s", f"{work.tokens_per_step:,.0f} tokens at {rate}"
    yield "attention", f"{step.attention:,.2f} s", f"over {work.attended_tokens:,.0f} tokens"
    yield "memory traffic", f"{step.memory_traffic:,.2f} s", f"at {gpu.memory_gb_s * SUSTAINED:,.0f} GB/s"
    yield "overhead", f"{step.overhead:,.2f} s", "waiting for the host to launch kernels"
    if cluster.ranks > 1:
        link, gb_s = cluster.link
        yield (
            "communication",
            f"{step.communication:,.2f} s",
            f"over {link} at {gb_s:,.0f} GB/s, less what compute hides",
        )
    if fit.execution.activation_offload:
        yield "offload", f"{step.offload:,.2f} s", "the layers' inputs, to host RAM and back"
    yield "optimizer", f"{step.optimizer:,.2f} s", "on the CPU" if fit.layout.offloads_optimizer else "on the GPU"
    if speed.correction != 1:
        where = "this machine" if speed.measured else "another machine with this GPU"
        yield "measured", f"x {speed.correction:,.2f}", f"on {where}"
    total = f"x {steps:,} steps = {duration(speed.hours * 3600)}"
    yield "one step", f"{step.total_s * speed.correction:,.2f} s", total


def _cost(plan: Plan, estimate: Estimate) -> Iterator[Row]:
    candidate, site = estimate.candidate, plan.site
    parts = {name: round(amount, 2) for name, amount in estimate.parts_usd.items()}
    checkpoint, every = size(candidate.checkpoint_gb * 1e9), duration(estimate.saves.interval_s)
    moving = ", the rest to move weights" if candidate.setup_hours * 3600 > estimate.boot_s + 30 else ""
    boot = duration(estimate.boot_s)
    yield (
        "compute",
        usd(parts["compute"]),
        f"{duration(candidate.work_hours * 3600)} at {usd(candidate.offer.usd_per_hour)}/h",
    )
    yield "set-up", usd(parts["setup"]), f"{duration(candidate.setup_hours * 3600)}: {boot} to boot{moving}"
    if candidate.offer.spot:
        uptime = duration(3600 / candidate.preemptions_per_hour)
        yield (
            "rework",
            usd(parts["rework"]),
            f"{candidate.rework_share:.1%}: a preemption every {uptime}, a save every {every}",
        )
    if candidate.evaluation_hours:
        why = f"{duration(candidate.evaluation_hours * 3600)} after the last step, with answers at their full length"
        yield "evaluation", usd(parts["evaluation"]), why
    if candidate.offer.disk_usd_per_hour:
        gb = ordered_gb(candidate.offer, candidate.disk_gb, plan.job.recipe.compute)
        yield "disks", usd(parts["disks"]), f"{gb:,} GB a node, at {usd(candidate.offer.disk_usd_per_hour)}/h in all"
    if candidate.offer.address_usd_per_hour:
        yield "addresses", usd(parts["addresses"]), "a public IPv4 address for each node"
    if plan.job.work:
        saves = f"{estimate.saves.count:,.0f} x {checkpoint} at {usd(candidate.upload_usd_per_gb)}/GB"
        yield "saves", usd(parts["checkpoint_egress"]), saves
        yield (
            "downloads",
            usd(parts["downloads"]),
            f"restores at {usd(candidate.download_usd_per_gb)}/GB, and the final model",
        )
        deleted = f", and for {site.soft_delete_days} days after each save's deletion" if site.soft_delete_days else ""
        yield "storage", usd(parts["storage"]), f"during the run, in {site}{deleted}"
    yield (
        "total",
        usd(candidate.total_usd()),
        "" if plan.job.work else "without the transfers of the command's own files",
    )
