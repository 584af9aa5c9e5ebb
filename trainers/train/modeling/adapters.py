"""Adds a recipe's LoRA adapters to the text part of a model, and to its vision tower if that is to learn."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import model as peft_lora
from peft.tuners.lora.layer import ParamWrapper, _LoraFactorsProxy
from peft.utils.integrations import gather_params_ctx
from safetensors.torch import load_file
from torch.nn.utils.parametrize import is_parametrized
from transformers.modeling_utils import set_quantized_state
from transformers.pytorch_utils import Conv1D

from orchestrator.lineage.adapters import WEIGHTS as ADAPTER_WEIGHTS
from orchestrator.messages.errors import OrchError
from orchestrator.models.parts import is_attention
from orchestrator.recipe.schema import Lora, Recipe
from trainers.train.modeling.base import Base
from trainers.train.modeling.parts import expert_weights, tied_modules, tower_predicate
from trainers.train.modeling.token_rows import ROWS, add_rows, rows_in_adapter

PEFT_ROWS = "token_adapter.trainable_tokens_delta"
# The kernels of these model types read the output projection's weight directly, so PEFT refuses to adapt it.
_FUSED_OUTPUT_MODELS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def add_adapters(lm: Any, base: Base, recipe: Recipe, *, fp32: bool = True) -> Any:
    """Returns a PEFT model around `lm`. With `fp32` the adapters are fp32, whatever the precision of the base."""
    with warnings.catch_warnings(), _without_importing_bitsandbytes():
        # PEFT sets this option for GPT-2 by itself, and warns of it.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # Merging the adapter unties the embeddings.
        try:
            adapted = get_peft_model(lm, lora_config(base, recipe), autocast_adapter_dtype=fp32)
        except ValueError as error:
            raise OrchError(f"PEFT cannot add these adapters, so change the recipe's `lora`: {error}") from error
    if recipe.lora.experts:
        _restore_nesting_order(adapted, expert_weights(base.structure))
    for module in adapted.modules():
        if hasattr(module, "lora_A"):
            # PEFT would copy the input to fp32, only for autocast to cast it back.
            module.cast_input_dtype_enabled = False
        if isinstance(module, ParamWrapper) and is_parametrized(module.get_base_layer(), module.parameter_name):
            module._activate_lora = partial(_activate_on_4_bit_weight, module)
    if tokens := rows_in_adapter(base, recipe):
        add_rows(adapted, tokens, fp32=fp32)
    return adapted


@contextmanager
def _without_importing_bitsandbytes() -> Iterator[None]:
    """Keeps PEFT from importing bitsandbytes only to look for its layers, which no model has before that import.

    The import brings in torch's compiler, and adds a quarter to a trainer's imports.
    """
    checks = peft_lora.is_bnb_available, peft_lora.is_bnb_4bit_available
    if "bitsandbytes" not in sys.modules:
        peft_lora.is_bnb_available = peft_lora.is_bnb_4bit_available = lambda: False
    try:
        yield
    finally:
        peft_lora.is_bnb_available, peft_lora.is_bnb_4bit_available = checks


def _restore_nesting_order(adapted: Any, names: list[str]) -> None:
    """Nests the adapters of a module's expert weights in the order of `names`.

    Two adapters on one module are told apart by which wraps the other, and on 4-bit weights PEFT swaps them.
    """
    lm = adapted.get_base_model()
    for path in {name.rpartition(".")[0] for name in names}:
        wrappers, module = {}, lm.get_submodule(path)
        while isinstance(module, ParamWrapper):
            wrappers[f"{path}.{module.parameter_name}"], module = module, module.base_layer
        for name in filter(wrappers.__contains__, names):
            wrappers[name].base_layer, module = module, wrappers[name]
        lm.set_submodule(path, module)


@contextmanager
def _activate_on_4_bit_weight(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """Adds an adapter to a 4-bit expert weight for one pass, in place of PEFT's `_activate_lora`.

    On a weight that is decoded as it is read, PEFT misses one of a layer's two adapters, and adds the other again in
    each pass.
    """
    parametrizations = wrapper.get_base_layer().parametrizations[wrapper.parameter_name]
    parametrizations.append(_LoraFactorsProxy(*wrapper.get_delta_factors(adapters[0])))
    try:
        yield
    finally:
        del parametrizations[-1]


def lora_config(base: Base, recipe: Recipe) -> LoraConfig:
    lora, lm = recipe.lora.as_first_released() if base.setup.first_release else recipe.lora, base.structure
    alpha = lora.alpha_or_default
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.use_dora,
        use_rslora=lora.use_rslora,
        target_modules=_targets(lm, lora, base.frozen_predicate(lm), base.trains_vision),
        target_parameters=_experts(lm) if lora.experts else None,
    )


def _targets(lm: Any, lora: Lora, is_frozen: Callable[[str], bool], trains_vision: bool) -> list[str]:
    """Returns PEFT's `target_modules`: short names if they select the same modules, and otherwise whole paths.

    A model with a vision or audio tower always gets whole paths, since short names would also fit its text-only class.
    """
    all_modules = dict(lm.named_modules())
    modules = {path: module for path, module in all_modules.items() if not is_frozen(path)}
    is_tower = tower_predicate(lm) if trains_vision else is_frozen
    has_tower = any(is_tower(name) for name, _ in lm.named_parameters())
    named = [target for target in lora.targets if target != "all-linear"]  # PEFT ignores "all-linear" inside a list.
    paths_by_target = {target: [path for path in modules if f".{path}".endswith(f".{target}")] for target in named}
    for paths in paths_by_target.values():  # A tower may give a target's name to a convolution, or to a wrapper.
        inner = (f"{path}.linear" if is_tower(path) and f"{path}.linear" in modules else path for path in list(paths))
        paths[:] = [path for path in inner if not is_tower(path) or isinstance(modules[path], torch.nn.Linear)]
    # PEFT itself complains only if none of the targets exists.
    if unknown := next((target for target, paths in paths_by_target.items() if not paths), None):
        known = sorted({path.rpartition(".")[2] for path, module in modules.items() if hasattr(module, "weight")})
        hint = " For its experts, set lora.experts." if expert_weights(lm) else ""
        raise OrchError(f"lora.targets: the model has no module {unknown}. It has {', '.join(known)}.{hint}")
    targets = {path for paths in paths_by_target.values() for path in paths} if has_tower else set(named)
    if not named or "all-linear" in lora.targets:
        paths = _linear_layers(lm, modules)
        names = {path.rpartition(".")[2] for path in paths}
        names_suffice = sum(path.rpartition(".")[2] in names for path in all_modules) == len(paths)
        targets.update(names if names_suffice and not has_tower else paths)
    return sorted(targets)


def _linear_layers(lm: Any, modules: dict[str, Any]) -> list[str]:
    """Returns the paths that "all-linear" stands for, which are those of all linear layers but the output.

    In a mixture of experts only the attention counts, since PEFT would mistake the other names for the experts'
    weights.
    """
    tied = tied_modules(lm)
    head, is_fused = lm.get_output_embeddings(), lm.config.model_type in _FUSED_OUTPUT_MODELS
    paths = [
        path
        for path, module in modules.items()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and path not in tied
        if not (is_fused and path.endswith(".out_proj")) and ".router" not in path
        if not hasattr(module, "n_groups")  # Such a module holds several matrices side by side.
    ]
    if not any(path.endswith(".experts") for path in modules):
        return paths
    return list(filter(is_attention, paths)) or [
        path for path in paths if path.endswith(("q_proj", "k_proj", "v_proj", "o_proj", "in_proj"))
    ]


def _experts(lm: Any) -> list[str]:
    """Returns the whole paths of the experts' weights. PEFT silently skips a 4-bit weight that is named otherwise."""
    if not (names := sorted(expert_weights(lm))):
        raise OrchError("lora.experts: the model has no experts. Leave it out.")
    return names


def starting_adapter_tensors(saved: dict[str, torch.Tensor], base: Base, recipe: Recipe) -> dict[str, torch.Tensor]:
    """Returns the tensors of the saved adapter that a run starts from, and checks that they fit the model.

    Redundant copies are left out, and the trained token rows are sorted by token id.
    """
    with torch.device("meta"), set_quantized_state():
        names = adapter_weights(add_adapters(base.skeleton(), base, recipe)).keys()
    wanted = {name for name in names if recipe.start.tokens or not name.endswith(PEFT_ROWS)}
    if mismatched := wanted - saved.keys() or {name for name in saved if ".lora_A" in name} - wanted:
        raise OrchError(f"The adapter {recipe.start.adapter} does not fit {recipe.model}, as {min(mismatched)} shows.")
    order = torch.tensor(recipe.start.tokens).argsort()
    return {name: saved[name][order] if name.endswith(PEFT_ROWS) else saved[name] for name in sorted(wanted)}


@torch.no_grad()
def load_starting_adapter(adapted: Any, base: Base, recipe: Recipe) -> None:
    """Copies the adapter in `base.adapter` into the model's.

    The run may train more token rows than that adapter has.
    """
    assert base.adapter
    weights, tokens = adapter_weights(adapted), rows_in_adapter(base, recipe)
    rows = [tokens.index(token) for token in sorted(recipe.start.tokens) if tokens]
    for name, tensor in starting_adapter_tensors(load_file(base.adapter / ADAPTER_WEIGHTS), base, recipe).items():
        with gather_params_ctx(weights[name]):
            weight = weights[name].data
            weight[rows if name.endswith(PEFT_ROWS) else ...] = tensor.to(weight)


def exported_name(name: str) -> str:
    """Returns a parameter's name in PEFT's files, which omit "default" and rename DoRA's magnitudes and token rows."""
    return name.replace(".default", "").replace("magnitude_vector.weight", "magnitude_vector").replace(ROWS, PEFT_ROWS)


def adapter_weights(lm: Any) -> dict[str, torch.nn.Parameter]:
    """Returns the trained parameters, by the names that they have in an export."""
    return {exported_name(name): weight for name, weight in lm.named_parameters() if weight.requires_grad}
