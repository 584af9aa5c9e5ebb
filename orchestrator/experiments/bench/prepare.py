"""Checks and plans every trial of a bench before anything is rented."""

import math
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.experiments.group_runner import estimate_usd
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import GroupMembership, LaunchPlan, affordable_tokens, prepare_launch, replan
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import usd
from orchestrator.planning.planner import NothingFits
from orchestrator.providers.registry import capabilities_of, with_provider, without_hosts
from orchestrator.recipe.load import override
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.messages import STEPS_TO_MEASURE
from orchestrator.runs.records.offers import Candidate

MAX_TRIALS = 64
_DEFAULT_GPU_TYPES = 3
_BUDGET_MARGIN = 3.0  # Set-up is most of a trial, and the least certain part of any estimate.
_STOPPING_S = 60.0
_COMMAND_HOURS = 0.25  # A command without `compute.hours` is taken to last this long.
# These settings turn the job into a trial. It hardly waits for capacity, uses spot if that is cheaper, and neither
# evaluates nor notifies.
_TRIAL_SETS = (
    *("limits.capacity_wait_hours=0.05", "compute.spot_max_hours=1e9"),
    *("train.eval_every_steps=", "eval=", "trackers=", "notify.webhook=", "checkpoint.every_steps=auto"),
    *("checkpoint.every_minutes=", "checkpoint.every_epoch=", "checkpoint.keep_every_steps="),
)
# This is set only after planning, since spot would look hopeless for a job that never saves.
_NO_SAVES = "checkpoint.every_steps=1e9"


@dataclass(frozen=True)
class BenchRequest:
    """What `orch bench` was given."""

    recipe: Recipe
    gpus: Sequence[str] = ()
    counts: Sequence[int] = ()
    seconds: float = 60.0  # Each machine is measured for this long, after its warm-up.
    budget_usd: float | None = None
    options: LaunchOptions = field(default_factory=LaunchOptions)


@dataclass(frozen=True)
class BenchTrial:
    """One kind of machine to measure."""

    gpu: str  # This is the GPU's name as the user gave it. It is empty on this computer.
    count: int
    launch_plan: LaunchPlan | None
    problem: str = ""  # This says why the trial has no launch plan.

    @property
    def estimate_usd(self) -> float:
        return estimate_usd(self.launch_plan.spec) if self.launch_plan else 0.0


@dataclass(frozen=True)
class Bench:
    """A bench whose trials are planned, and have not started."""

    request: BenchRequest
    name: str
    base: LaunchPlan  # This plan holds what all trials share: the store, the data and the uploads.
    trials: Sequence[BenchTrial]

    @property
    def estimate_usd(self) -> float:
        return sum(trial.estimate_usd for trial in self.trials)

    @property
    def budget_usd(self) -> float | None:
        """The most that the whole bench may spend, or None on this computer."""
        if not self.base.spec.billed:
            return None
        default_usd = min(
            math.ceil(_BUDGET_MARGIN * self.estimate_usd), self.request.recipe.limits.budget_usd or math.inf
        )
        return self.request.budget_usd or default_usd


def prepare_bench(request: BenchRequest, progress: Callable[[str], None] = lambda _: None) -> Bench:
    """Plans a trial for each requested machine. Raises OrchError if the trials would cost more than the budget."""
    recipe = without_hosts(with_provider(request.recipe, request.options.provider), "A bench")
    local, *other_kinds = {not capabilities.billed for capabilities in capabilities_of(recipe)}
    if other_kinds:
        raise InputError("A bench measures this computer or rented machines, not both. Choose with --provider.")
    name = f"{recipe.name[:40]}-bench-{secrets.token_hex(2)}"
    machines = [] if local else _machine_names(request.gpus or recipe.compute.gpus, request.counts)
    if local:
        LaunchOptions(ranks=request.counts).check(recipe)
    if max(len(machines), len(request.counts)) > MAX_TRIALS:
        raise InputError(f"A bench may try {MAX_TRIALS} machines at most. Shorten --gpus or --counts.")
    if recipe.train.has_auto_steps:  # A trial has no limits, so it stands for the length that they would give.
        tokens = affordable_tokens(recipe, request.options)
        recipe = recipe.changed("train", steps=None, **({"tokens": tokens, "epochs": None} if tokens else {}))
    trial_recipe = _trial_recipe(recipe, name, machines, local)
    group = GroupMembership(name, full_run=recipe.train, is_bench_trial=True)
    base = prepare_launch(trial_recipe, request.options, group=group, progress=progress)
    total_steps = base.spec.total_steps and max(base.spec.total_steps, STEPS_TO_MEASURE)
    base = replace(base, spec=base.spec.replace(total_steps=total_steps))
    if local:
        trials = [_local_trial(base, count) for count in sorted(set(request.counts or [1]))]
        return Bench(request, name, base, trials)
    if not machines and base.cost_plan:
        ranked_gpus = list(dict.fromkeys(candidate.offer.gpu for candidate in base.cost_plan.options))
        machines = _machine_names(ranked_gpus[:_DEFAULT_GPU_TYPES], request.counts)
    trials = [_rented_trial(base, request, machine, number) for number, machine in enumerate(machines, 1)]
    bench = Bench(request, name, base, trials)
    if bench.estimate_usd > (bench.budget_usd or 0):
        raise OrchError(
            f"The bench would cost about {usd(bench.estimate_usd)}, which is over its budget of "
            f"{usd(bench.budget_usd or 0)}. Raise --budget, or shorten --gpus or --counts."
        )
    return bench


def _machine_names(gpus: Sequence[str], counts: Sequence[int]) -> list[str]:
    """Returns each combination of a GPU and a count, as `compute.gpus` spells it."""
    try:
        asked = [parse_gpu(gpu) for gpu in gpus]
    except ValueError as error:
        raise InputError(f"Each of --gpus {error}.") from error
    pairs = [(gpu, count) for gpu, own_count in asked for count in sorted(counts) or [own_count or 0]]
    return list(dict.fromkeys(f"{gpu}:{count}" if count else gpu for gpu, count in pairs))


def _trial_recipe(recipe: Recipe, name: str, machines: Sequence[str], local: bool) -> Recipe:
    sets = [*_TRIAL_SETS, f"name={name}", f"compute.gpus={','.join(machines)}"]
    if recipe.command and not local:
        if not machines:
            raise InputError("Name the GPUs to try the command on, like --gpus L40S,H100.")
        sets.append(f"compute.hours={recipe.compute.hours or _COMMAND_HOURS}")
    return override(recipe.without_limits(), sets)


def _local_trial(base: LaunchPlan, count: int) -> BenchTrial:
    recipe = override(base.spec.recipe, [f"name={base.spec.name}-{count}x", _NO_SAVES])
    return BenchTrial("", count, replace(base, spec=base.spec.replace(recipe=recipe, ranks=(count,))))


def _rented_trial(base: LaunchPlan, request: BenchRequest, machine: str, number: int) -> BenchTrial:
    """Plans the trial on one kind of machine. If no offer suits it, the trial gets a `problem` instead of a plan."""
    gpu, count = parse_gpu(machine)
    name = f"{base.spec.name}-{number}-{re.sub(r'[^A-Za-z0-9]+', '-', gpu)[:16].strip('-')}"
    recipe = override(base.spec.recipe, [f"name={name}", f"compute.gpus={machine}"])
    try:
        launch_plan = replan(base, recipe, request.options)
    except InputError:
        raise
    except OrchError as error:
        return BenchTrial(gpu, count or 1, None, error.summary if isinstance(error, NothingFits) else str(error))
    count = count or launch_plan.spec.candidates[0].offer.gpu_count
    candidates = [
        _sized_for_trial(candidate, launch_plan, request.seconds) for candidate in launch_plan.spec.candidates
    ]
    candidates = sorted(
        (candidate for candidate in candidates if candidate.offer.gpu_count == count), key=Candidate.total_usd
    )
    market = recipe.compute.market
    candidates = [candidate for candidate in candidates if market in ("auto", candidate.offer.market)]
    return BenchTrial(
        gpu,
        count,
        replace(
            launch_plan,
            spec=launch_plan.spec.replace(recipe=override(recipe, [_NO_SAVES]), candidates=tuple(candidates)),
        ),
    )


def _sized_for_trial(candidate: Candidate, launch_plan: LaunchPlan, seconds: float) -> Candidate:
    """Returns the candidate with the time and cost of a trial in place of those of the whole job."""
    steps, whole_s = launch_plan.spec.total_steps, candidate.work_hours * 3600
    min_steps_s = STEPS_TO_MEASURE * whole_s / steps if steps else min(whole_s, _COMMAND_HOURS * 3600)
    hours = (min_steps_s + seconds + _STOPPING_S) / 3600
    candidate = candidate.replace(work_hours=hours, evaluation_hours=0.0)
    return candidate.replace(rework_share=0.0, overhead_usd_per_hour=0.0, fixed_usd=0.0, checkpoint_gb=0.0)
