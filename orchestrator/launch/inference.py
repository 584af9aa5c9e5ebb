"""Plans an evaluation or a server for a run's result. Each is a run of its own, with a supervisor and a budget."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.files import hub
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
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.sizing import measure_architecture
from orchestrator.models.support import text_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.providers.registry import capabilities_of, with_provider
from orchestrator.providers.secrets import HUB_TOKEN
from orchestrator.recipe.load import override
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.recipe.secrets import is_withheld, with_secrets, withhold
from orchestrator.runs.jobs.base import SourceResult
from orchestrator.runs.jobs.inference import InferenceJob
from orchestrator.runs.journal import load_state
from orchestrator.runs.records.offers import HOST, LOCAL
from orchestrator.storage.base import Store
from orchestrator.system.gpus import GPUS
from orchestrator.text.secrets import is_secret

_USABLE_GPU_SHARE = 0.9  # vLLM takes this share of a GPU's memory.
_RESERVED_GIB_PER_GPU = 3.0  # The runtime and the activations take this much on each GPU.
# The KV cache gets at least this share of the weights' size, which holds a few long conversations.
_MIN_CACHE_SHARE = 0.05
_GPU_COUNTS = (1, 2, 4, 8)
_BASE_DISK_GB = 60
_CONTEXT_TOKENS = 8192


@dataclass(frozen=True)
class InferenceRequest:
    """An evaluation or a server that is to be launched, and what its machine must hold."""

    job: InferenceJob
    hours: float
    arguments: Mapping[str, object] = field(default_factory=dict)  # These are added to the job's command line.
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
        if gpu.bf16 and not gpu.model.startswith("MI") and heads % count == 0
        if kv_heads % count == 0 or count % kv_heads == 0
        if count * (gpu.memory_gib * _USABLE_GPU_SHARE - _RESERVED_GIB_PER_GPU) >= needed_gib
    )


def cache_bytes(model: Dimensions, tokens: int) -> int:
    """Returns the size of one conversation's KV cache in 16 bits. vLLM does not start without room for its longest."""
    heads = model.find("heads")
    width = 2 * (model.find("kv_heads") or heads) * (model.find("head_dim") or model.find("hidden") // (heads or 1))
    if latent := model.find("kv_lora_rank"):
        width = latent + model.find("qk_rope_head_dim")
    cached_tokens = {"full_attention": tokens, "sliding_attention": min(tokens, model.find("sliding_window") or tokens)}
    kinds = model.listed("layer_types") or ["full_attention"] * model.find("layers")
    return 2 * width * sum(cached_tokens.get(kind, 0) for kind in kinds)


def plan_inference(
    store: Store, result: RunResult, request: InferenceRequest, options: LaunchOptions, sets: Sequence[str] = ()
) -> LaunchPlan:
    """Plans the job where its source was trained, unless the options or the `--set` values in `sets` say otherwise."""
    spec, source_recipe = result.spec, result.spec.recipe
    check_usable(store, result)
    providers = (LOCAL,) if spec.local else source_recipe.compute.providers
    placement = {"providers": providers, "regions": source_recipe.compute.regions, "hosts": source_recipe.compute.hosts}
    compute = Compute(market="on-demand", hours=request.hours).model_copy(update=placement)
    name = f"{spec.name[:50]}-{request.job.kind}-{secrets.token_hex(2)}"
    command = request.job.command({"store": store.url, "run": spec.name, "step": result.step, **request.arguments})
    recipe = override(Recipe(name=name, command=command, compute=compute), sets)
    if spec.local and recipe.compute.hosts and recipe.compute.providers == providers:
        recipe = with_provider(recipe, HOST)  # A user who names a host does not mean this computer.
    recipe = with_provider(recipe, options.provider)
    env = _inherited_env(result, request) | recipe.env | dict(request.env)
    recipe = withhold(recipe.model_copy(update={"env": env}))
    if any(capabilities.remote for capabilities in capabilities_of(recipe)):
        recipe = _sized_for_remote_machine(store, result, recipe, request)
    # `--set` must not change the command, and nothing in it is a secret to be withheld.
    recipe = recipe.model_copy(update={"command": command})
    checks.enforce(recipe, store.url, "launch")
    launch_plan = plan_job(JobDefinition(recipe, request.job), store, options, folders=request.folders)
    if result.step < (spec.total_steps or 0) and result.step != load_state(store, spec.name).result_step:
        unfinished = f"This is step {result.step:,} of the {spec.total_steps:,} of {spec.name}."
        return replace(launch_plan, warnings=[unfinished, *launch_plan.warnings])
    return launch_plan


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
    spec, location = result.spec, _architecture_location(store, result)
    limit = positions(builtin_config(location) or read_config(location, spec.recipe.revision))
    wanted = max(_CONTEXT_TOKENS, (spec.recipe.data and spec.recipe.data.seq_len) or 0)
    return min(wanted, limit or wanted)


def _architecture_location(store: Store, result: RunResult) -> str:
    """Returns the location of a model that has the result's architecture: the result itself, or else its base."""
    is_whole = result.folder and not result.spec.recipe.training.adapter
    return location_of(store, result.folder or "") if is_whole else base_location(store, result.spec)


def _sized_for_remote_machine(store: Store, result: RunResult, recipe: Recipe, request: InferenceRequest) -> Recipe:
    """Returns the recipe with the GPUs, the disk and the hub token that a remote machine needs for this model."""
    spec, location = result.spec, _architecture_location(store, result)
    if Path(base := base_location(store, spec) if request.needs_base else location).is_absolute():
        raise InputError(f"{spec.name} needs {base}, which a rented machine cannot read. Add --provider local.")
    config = builtin_config(location) or read_config(location, spec.recipe.revision)
    weight_bytes = 2 * measure_architecture(config, WeightFiles(location, spec.recipe.revision)).params
    model = Dimensions(text_settings(config), location)
    heads, kv_heads = model.find("heads"), model.find("kv_heads") or 1
    fitting = gpus_for(weight_bytes, heads, kv_heads, cache_bytes(model, request.context_tokens))
    if not (gpus := recipe.compute.gpus or fitting):
        raise OrchError(f"No single machine holds the {size(weight_bytes)} of {spec.name} in 16 bits.")
    # The disk has room for the base, a merged copy, and weights in fp32.
    disk_gb = recipe.compute.disk_gb or round(_BASE_DISK_GB + 3 * weight_bytes / 1e9)
    is_for_tasks = request.needs_base and HUB_TOKEN in spec.recipe.secrets  # A benchmark's data may be gated.
    needs_token = HUB_TOKEN not in recipe.env and hub.token() and (is_for_tasks or _needs_token(result, request))
    recipe = recipe.changed("compute", gpus=gpus, disk_gb=disk_gb)
    return recipe.model_copy(update={"secrets": (*recipe.secrets, *([HUB_TOKEN] if needs_token else []))})
