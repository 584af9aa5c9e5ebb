"""Plans the jobs that use a trained model. Each is a run of its own, with a supervisor and a budget."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.data.tokenizing.tokenizer import ModelTokenizer, find_image_processor
from orchestrator.files import hub
from orchestrator.files.bucket import in_bucket
from orchestrator.launch import checks
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.placement import JobDefinition
from orchestrator.launch.prepare import LaunchPlan, plan_job
from orchestrator.launch.uploads import Folders
from orchestrator.lineage.results import RunResult, base_location, check_usable, location_of
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import size
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import positions, read_config
from orchestrator.models.context import with_extended_context
from orchestrator.models.dimensions import Dimensions, kv_cache_bytes
from orchestrator.models.footprint import LEAST_CONVERSATIONS, VLLM_GPU_SHARE, VLLM_RESERVED_BYTES
from orchestrator.models.sizing import measure_architecture
from orchestrator.models.support import text_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.providers.registry import Providers, capabilities_of, with_provider
from orchestrator.providers.secrets import HUB_TOKEN
from orchestrator.recipe.load import override
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import is_withheld, with_secrets, withhold
from orchestrator.runs.jobs.base import Job, SourceResult
from orchestrator.runs.jobs.inference import ServeJob
from orchestrator.runs.journal import load_state
from orchestrator.runs.records.offers import HOST, LOCAL
from orchestrator.storage.base import Store
from orchestrator.system.gpus import GPUS
from orchestrator.text.secrets import is_secret

# The KV cache gets at least this share of the weights' size, which holds a few long conversations.
_MIN_CACHE_SHARE = 0.05
_GPU_COUNTS = (1, 2, 4, 8)
_BASE_DISK_GB = 60
_CONTEXT_TOKENS = 8192
_ANY_HOURS = 1e6


@dataclass(frozen=True)
class InferenceRequest:
    """A job that is to be launched, and what its machine must hold."""

    job: Job
    hours: float
    arguments: Mapping[str, object] = field(default_factory=dict)  # These are added to the job's command line.
    name: str | None = None  # This is the run's name, which is otherwise a random one.
    is_resumable: bool = False  # The job stores its work as it goes, and reads its settings from its own run.
    needs_base: bool = False  # The base model is read too, even if the result is a whole model.
    context_tokens: int = 0  # A conversation of this length must fit.
    env: Mapping[str, str] = field(default_factory=dict)
    folders: Folders = field(default_factory=dict)


def source_of(result: RunResult) -> SourceResult:
    return SourceResult(run=result.spec.name, run_uid=result.spec.run_uid, step=result.step)


def gpus_for(weight_bytes: float, heads: int, kv_heads: int = 1, cache_bytes: float = 0) -> tuple[str, ...]:
    """Returns every GPU type and count that holds the weights and the KV cache, as `compute.gpus` spells them.

    vLLM needs an NVIDIA GPU, bf16 for most exports, and attention heads that divide evenly among the GPUs.
    """
    needed_gib = (weight_bytes + max(cache_bytes, weight_bytes * _MIN_CACHE_SHARE)) / 2**30
    return tuple(
        f"{gpu.name}:{count}"
        for gpu in GPUS
        for count in _GPU_COUNTS
        if gpu.bf16 and not gpu.amd and heads % count == 0
        if kv_heads % count == 0 or count % kv_heads == 0
        if count * (gpu.memory_gib * VLLM_GPU_SHARE - VLLM_RESERVED_BYTES / 2**30) >= needed_gib
    )


def plan_inference(
    store: Store, result: RunResult, request: InferenceRequest, options: LaunchOptions, sets: Sequence[str] = ()
) -> LaunchPlan:
    """Plans the job where its source was trained, unless the options or the `--set` values in `sets` say otherwise."""
    spec, source_compute = result.spec, result.spec.recipe.compute
    check_usable(store, result)
    placement = {
        "providers": source_compute.providers,
        "regions": source_compute.regions,
        "hosts": source_compute.hosts,
        "slurm": source_compute.slurm,
        "kubernetes": source_compute.kubernetes,
    }
    if request.job.cpu_work:  # Such a job is planned only if this computer cannot do it, and it needs no host's GPUs.
        rented = tuple(name for name in source_compute.providers if not Providers().named(name).capabilities.owned)
        placement = {"providers": rented, "regions": source_compute.regions}
    elif spec.local:
        placement["providers"] = (LOCAL,)
    arguments = {"store": store.url, "run": spec.name, "step": result.step, **request.arguments}
    command = request.job.command({} if request.is_resumable else arguments)
    name = request.name or f"{spec.name[:50]}-{request.job.kind}-{secrets.token_hex(2)}"
    recipe = _recipe(Recipe(name=name, command=command), placement, request, options, sets)
    recipe = withhold(
        recipe.model_copy(update={"env": _inherited_env(result, request) | recipe.env | dict(request.env)})
    )
    if _is_remote(recipe):
        location = _architecture_location(store, result)
        base = Path(base_location(store, spec) if request.needs_base else location)
        if base.is_absolute() and not base.is_relative_to(store.url):
            raise InputError(f"{spec.name} needs {base}, which a rented machine cannot read. Add --provider local.")
        is_for_tasks = request.needs_base and HUB_TOKEN in spec.recipe.secrets  # A benchmark's data may be gated.
        recipe = _with_hub_token(recipe, lambda: is_for_tasks or _needs_token(result, request))
        recipe = recipe if request.job.cpu_work else _sized(recipe, location, spec.recipe.revision, request)
    launch_plan = _plan(store, recipe, command, request, options)
    state = load_state(store, spec.name)
    if result.step < (total_steps := state.total_steps(spec) or 0) and result.step != state.result_step:
        unfinished = f"This is step {result.step:,} of the {total_steps:,} of {spec.name}."
        return replace(launch_plan, warnings=[unfinished, *launch_plan.warnings])
    return launch_plan


def plan_base_inference(
    store: Store, base: Recipe, request: InferenceRequest, options: LaunchOptions, sets: Sequence[str] = ()
) -> LaunchPlan:
    """Plans a job for the model that `base` names. With a folder for a store, it stays on this computer."""
    assert request.name
    model, command = str(base.model), request.job.command()
    placement = {} if in_bucket(store.url) else {"providers": (LOCAL,)}
    recipe = Recipe(name=request.name, command=command, model=model, revision=base.revision)
    if _is_remote(recipe := withhold(_recipe(recipe, placement, request, options, sets))):
        recipe = _with_hub_token(recipe, lambda: hub.is_hub_id(model) and hub.needs_token(model, base.revision))
        recipe = _sized(recipe, model, base.revision, request)
    return _plan(store, recipe, command, request, options)


def _recipe(
    recipe: Recipe,
    placement: Mapping[str, object],
    request: InferenceRequest,
    options: LaunchOptions,
    sets: Sequence[str],
) -> Recipe:
    """Returns the job's recipe with its default `compute` settings, and then the user's changes."""
    # A job that loses nothing to a preemption takes spot however long it is.
    market = {"spot_max_hours": _ANY_HOURS} if request.is_resumable else {"market": "on-demand"}
    recipe = override(recipe.changed("compute", hours=request.hours, **market, **placement), sets)
    if recipe.compute.hosts and recipe.compute.providers == placement.get("providers") == (LOCAL,):
        recipe = with_provider(recipe, HOST)  # A user who names a host does not mean this computer.
    recipe = with_provider(recipe, options.provider)
    return _where_a_server_is_reached(recipe) if isinstance(request.job, ServeJob) else recipe


def _where_a_server_is_reached(recipe: Recipe) -> Recipe:
    """Returns the recipe without the providers whose machines this computer has no tunnel to."""
    names = recipe.compute.providers
    reached = tuple(name for name in names if Providers().named(name).terms(name).tunnels)
    if names and not reached:
        raise InputError(f"A server at {names[0]} could not be reached from here. Name another place with --provider.")
    return recipe.changed("compute", providers=reached, slurm=None)


def _is_remote(recipe: Recipe) -> bool:
    return any(capabilities.remote for capabilities in capabilities_of(recipe))


def _with_hub_token(recipe: Recipe, is_needed: Callable[[], object]) -> Recipe:
    needs_token = HUB_TOKEN not in recipe.env and hub.token() and is_needed()
    return recipe.model_copy(update={"secrets": (*recipe.secrets, HUB_TOKEN)}) if needs_token else recipe


def _plan(store: Store, recipe: Recipe, command: str, request: InferenceRequest, options: LaunchOptions) -> LaunchPlan:
    # `--set` must not change the command, and nothing in it is a secret to be withheld.
    recipe = recipe.model_copy(update={"command": command})
    checks.enforce(recipe, store.url, "launch")
    return plan_job(JobDefinition(recipe, request.job), store, options, folders=request.folders)


def _inherited_env(result: RunResult, request: InferenceRequest) -> dict[str, str]:
    """Returns the source run's `env` without its secrets, except a hub token that is needed to download the base."""
    source_recipe = result.spec.recipe
    env = {
        name: value for name, value in source_recipe.env.items() if not (is_withheld(value) or is_secret(name, value))
    }
    token = with_secrets(source_recipe.env.get(HUB_TOKEN, ""))
    return env | ({HUB_TOKEN: token} if token and not is_withheld(token) and _needs_token(result, request) else {})


def _needs_token(result: RunResult, request: InferenceRequest) -> bool:
    """Returns whether the job downloads a base model that is gated or private."""
    spec, model = result.spec, str(result.spec.recipe.model)
    reads_base = request.needs_base or spec.recipe.training.adapter or not result.folder
    is_on_hub = "model" not in spec.uploads and hub.is_hub_id(model)
    return bool(reads_base and is_on_hub and hub.needs_token(model, spec.recipe.revision))


def context_tokens(store: Store, result: RunResult) -> int:
    """Returns the longest conversation that a server accepts, which is never above the model's own limit."""
    spec, limit = result.spec, positions(text_settings(config_of(store, result)))
    wanted = max(_CONTEXT_TOKENS, (spec.recipe.data and spec.recipe.data.seq_len) or 0)
    return min(wanted, limit or wanted)


def config_of(store: Store, result: RunResult) -> dict[str, Any]:
    """Returns the config of a model that has the result's architecture."""
    location = _architecture_location(store, result)
    recipe = result.spec.recipe
    return with_extended_context(builtin_config(location) or read_config(location, recipe.revision), recipe)


def tokenizer_of(store: Store, result: RunResult, files: dict[str, bytes]) -> ModelTokenizer:
    """Returns the tokenizer in a run's `files`, with the image processor that it trained with, or else its base's."""
    spec = result.spec
    images = spec.setup.image_processor or find_image_processor(
        _architecture_location(store, result), spec.recipe.revision, None
    )
    return ModelTokenizer(spec.name, files, image_processor=images)


def _architecture_location(store: Store, result: RunResult) -> str:
    """Returns the location of a model that has the result's architecture: the result itself, or else its base."""
    is_whole = result.folder and not result.spec.recipe.training.adapter
    return location_of(store, result.folder or "") if is_whole else base_location(store, result.spec)


def _sized(recipe: Recipe, location: str, revision: str | None, request: InferenceRequest) -> Recipe:
    """Returns the recipe with the GPUs and the disk that a remote machine needs for the model at `location`."""
    config = builtin_config(location) or read_config(location, revision)
    architecture = measure_architecture(config, WeightFiles(location, revision))
    model, weight_bytes = Dimensions(text_settings(config), location), 2 * architecture.params
    # vLLM does not start without room for its longest conversation, and for the recurrent state of several.
    cache_bytes = kv_cache_bytes(model, request.context_tokens) + 2 * LEAST_CONVERSATIONS * architecture.state_bytes
    fitting = gpus_for(weight_bytes, model.find("heads"), model.find("kv_heads") or 1, cache_bytes)
    if not (gpus := recipe.compute.gpus or fitting):
        raise OrchError(f"No single machine holds the {size(weight_bytes)} of this model in 16 bits.")
    # The disk has room for the base, a merged copy, and weights in fp32.
    return recipe.changed(
        "compute", gpus=gpus, disk_gb=recipe.compute.disk_gb or round(_BASE_DISK_GB + 3 * weight_bytes / 1e9)
    )
