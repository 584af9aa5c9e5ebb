"""Chooses the quickest execution config that fits a machine, or says what the machine is short of."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial

from orchestrator.planning.performance.memory import GpuMemory, gpu_memory, host_ram_gib
from orchestrator.planning.performance.search_space import context_sizes, executions, layouts
from orchestrator.planning.performance.speed import Cluster, StepTime, step_time
from orchestrator.planning.performance.workload import Workload
from orchestrator.recipe.keys import affects
from orchestrator.recipe.schema import Train
from orchestrator.recipe.tags import SPEED
from orchestrator.runs.parallel_layout import ParallelLayout, saves_more, savings
from orchestrator.runs.records.offers import ExecutionConfig, Fallback
from orchestrator.system.gpus import Gpu

# A more complex config or a larger micro-batch wins only if it cuts the step time below this share. A machine that
# replaces a lost one is more likely to fit the simpler config too, and so to compute the same bits.
_WORTHWHILE_TIME_RATIO = 0.97
_WORTHWHILE_MEMORY_RATIO = 0.9  # After an overflow, a config is worth an attempt if it needs under this share.
_STEP_KEYS = [name for name in Train.model_fields if SPEED in affects(f"train.{name}")]


@dataclass(frozen=True)
class Fit:
    """An execution config that fits the GPUs, with its memory and speed."""

    execution: ExecutionConfig
    layout: ParallelLayout
    memory: GpuMemory  # This is the memory at the step's peak.
    needed_gib: float  # This is the peak with its safety margins.
    ram_gib: float  # Each node needs this much host RAM.
    work: Workload = field(repr=False)
    cluster: Cluster

    @cached_property
    def step(self) -> StepTime:
        """The time of a step. It is worked out late, since many fits are ruled out without it."""
        return step_time(self.work, self.execution, self.cluster)

    @property
    def last_resorts(self) -> int:
        """The number of the two costliest techniques that it uses: tiles and activation offload."""
        return self.execution.tiled_mlp + self.execution.activation_offload

    @property
    def offloads(self) -> bool:
        return self.layout.offloads_optimizer or self.execution.activation_offload


@dataclass(frozen=True)
class Misfit:
    """Why the job does not fit a machine."""

    why: str
    needed_ratio: float = math.inf  # For a machine that is too small, this is the memory needed divided by its own.


@dataclass(frozen=True)
class Fits:
    """Every way to fit a cluster's GPUs, simplest first. Machines with these GPUs differ in their RAM."""

    fits: tuple[Fit, ...]
    misfit: Misfit  # This is the reason to give if `fits` is empty.

    def best(self, ram_gib: float | None) -> Fit | Misfit:
        """Returns the quickest fit for a machine with this much RAM. None means that its RAM is unknown."""
        best, fewest_needed = None, dict[tuple[ParallelLayout, int | None], int]()
        for fit in self._within(ram_gib):
            techniques = fit.execution.activation_checkpointing + fit.last_resorts
            if techniques > fewest_needed.setdefault((fit.layout, fit.execution.micro_batch_size), techniques):
                continue  # The same micro-batch fits with less recomputing, which is always quicker.
            if best is None or fit.step.total_s < _WORTHWHILE_TIME_RATIO * best.step.total_s:
                best = fit
        if best or not self.fits or ram_gib is None:
            return best or self.misfit
        least = min(self.fits, key=lambda fit: fit.ram_gib)
        purpose = " to offload" if least.offloads else ""
        return _shortfall(least.ram_gib, ram_gib, f"of host RAM{purpose}")

    def fallbacks(self, chosen: Fit, ram_gib: float | None) -> tuple[Fallback, ...]:
        """Returns the configs to try in turn if the chosen one overflows even with its smallest micro-batch.

        Each saves memory in every way that the one before it does, and in more.
        """
        by_need = sorted(self._within(ram_gib), key=lambda fit: -fit.needed_gib)
        leanest = {savings(fit.execution): fit for fit in by_need}
        chain = [leanest[savings(chosen.execution)]]

        def is_leaner(fit: Fit, ratio: float = _WORTHWHILE_MEMORY_RATIO) -> bool:
            needs_less = fit.needed_gib < ratio * chain[-1].needed_gib
            return needs_less and saves_more(fit.execution, chain[-1].execution)

        for fit in sorted(filter(is_leaner, leanest.values()), key=lambda fit: fit.step.total_s):
            chain += [fit] * is_leaner(fit)
        chain += [by_need[-1]] * is_leaner(by_need[-1], 1.0)  # The leanest is worth a last attempt for any gain.
        return tuple(
            Fallback(execution=fit.execution, slowdown=max(1.0, fit.step.total_s / chosen.step.total_s))
            for fit in chain[1:]
        )

    def _within(self, ram_gib: float | None) -> list[Fit]:
        return [fit for fit in self.fits if ram_gib is None or fit.ram_gib <= ram_gib]


class Fitter:
    """Fits one job to many clusters. Its memory is worked out once for each number of ranks and each maker of GPUs."""

    def __init__(self, work: Workload, train: Train) -> None:
        self._work, self._train = work, train
        self.find_fits = cache(self._find_fits)
        self._series = cache(lambda layout, precision: executions(work, train, layout, precision))
        on_amd = replace(work, sdpa=True)  # The trainer does not use FlashAttention there.
        self._memory = cache(lambda execution, ranks, amd: gpu_memory(on_amd if amd else work, execution, ranks))
        self._ram_gib = cache(partial(host_ram_gib, work))

    def _find_fits(self, cluster: Cluster) -> Fits:
        work, train, gpu, ranks = self._work, self._train, cluster.gpu, cluster.ranks
        if why := _unsupported(work, train, gpu):
            return Fits((), Misfit(why))
        if ranks % (sharing := train.context_parallel or 1):
            return Fits((), Misfit(f"train.context_parallel {sharing} does not divide {ranks} GPUs"))
        if not (sizes := context_sizes(work, train, ranks)):
            idle = ranks - work.batch_size * sharing
            return Fits((), Misfit(f"train.batch_size {work.batch_size} leaves {idle} of {ranks} GPUs idle"))
        precision = train.precision or ("bf16" if gpu.bf16 else "fp32" if work.setup.overflows_fp16 else "fp16")
        fits, least_gib = [], math.inf
        for layout in (layout for size in sizes for layout in layouts(work, train, ranks, size)):
            for series in self._series(layout, precision):
                for execution in series:
                    memory, needed_gib = self._memory(execution, ranks, gpu.amd)
                    least_gib = min(least_gib, needed_gib)
                    if needed_gib > gpu.memory_gib:
                        break
                    ram_gib = self._ram_gib(execution, cluster.count, cluster.nodes)
                    fits.append(Fit(execution, layout, memory, needed_gib, ram_gib, work, cluster))
        fits.sort(key=lambda fit: fit.last_resorts)
        return Fits(tuple(fits), _shortfall(least_gib, gpu.memory_gib, "of GPU memory"))


def fitter_for(work: Workload, train: Train) -> Fitter:
    """Returns a fitter, which is shared with any recent job that differs only in what does not affect a step."""
    return _shared_fitter(work, Train(**{name: getattr(train, name) for name in _STEP_KEYS}))


_shared_fitter = lru_cache(maxsize=4)(Fitter)


def find_fits(work: Workload, train: Train, cluster: Cluster) -> Fits:
    return Fitter(work, train).find_fits(cluster)


def _shortfall(needed_gib: float, present_gib: float, what: str) -> Misfit:
    why = f"needs {needed_gib:,.1f} GiB {what}, has {present_gib:,.1f}: {needed_gib - present_gib:,.1f} GiB short"
    return Misfit(why, needed_gib / present_gib)


def _unsupported(work: Workload, train: Train, gpu: Gpu) -> str:
    """Returns why this GPU or model cannot run the recipe's settings, or an empty string."""
    if (train.precision == "bf16" and not gpu.bf16) or (train.precision == "fp8" and not gpu.fp8):
        return f"has no {train.precision}, which train.precision asks for"
    if train.precision == "fp8" and work.training.quantised:
        return "QLoRA's 4-bit layers cannot compute in fp8, which train.precision asks for"
    if work.quantised_experts and train.zero_stage == 3:
        return "ZeRO-3 cannot shard the 4-bit experts that this run began with"
    if train.sampler == "vllm" and (gpu.amd or not gpu.bf16):
        return "cannot run vLLM in bf16, which train.sampler asks for"
    if train.attention == "flash" and not gpu.bf16:
        return "is too old for FlashAttention, which train.attention asks for"
    return ""
