"""Finds the parts of a transformers model: its text model, its vision and audio towers, and its experts."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from orchestrator.models.parts import is_tower


def unwrap_peft(lm: Any) -> Any:
    """Returns the transformers model, without any PEFT wrapper."""
    return lm.get_base_model() if hasattr(lm, "get_base_model") else lm


def path_of(model: nn.Module, part: nn.Module) -> str:
    return str(next(path for path, module in model.named_modules() if module is part))


def text_body(lm: Any) -> tuple[str, Any]:
    """Returns the path and the module of the innermost model that holds the embeddings.

    It outputs the hidden states.
    """
    lm = unwrap_peft(lm)
    table = path_of(lm, lm.get_input_embeddings())
    holders = [
        (path, module)
        for path, module in lm.named_modules()
        if isinstance(module, PreTrainedModel) and table.startswith(f"{path}.")
    ]
    return holders[-1] if holders else ("", lm)


def tower_predicate(lm: Any) -> Callable[[str], bool]:
    """Returns a function that tells whether a module or weight, given by its path, is one that text never passes."""
    text_config = lm.config.get_text_config()
    roots = (
        path
        for path, module in lm.named_modules()
        if isinstance(module, PreTrainedModel) and module.config is text_config
    )
    if not (root := next(roots, "")):
        return is_tower
    ends = (lm.get_input_embeddings(), lm.get_output_embeddings())
    text_prefixes = tuple(f"{path}." for path in (root, *(path_of(lm, end) for end in ends if end is not None)))
    return lambda path: is_tower(path) or not f"{path}.".startswith(text_prefixes)


def tied_modules(lm: Any) -> set[str]:
    """Returns the paths of the modules that share a weight with another module."""
    return {name.rpartition(".")[0] for pair in lm.all_tied_weights_keys.items() for name in pair}


def expert_weights(lm: Any) -> list[str]:
    """Returns the names of the 3-D tensors that each stack one matrix of every expert in a layer."""
    return [
        name
        for name, weight in lm.named_parameters()
        if len(whole_shape(weight)) == 3 and name.rpartition(".")[0].endswith("experts") and not is_tower(name)
    ]


def feed_forward_blocks(lm: Any) -> list[Any]:
    """Returns the text model's MLPs and its layers' experts. A mixture's router belongs to neither."""
    return [
        module
        for path, module in text_body(lm)[1].named_modules()
        if path.endswith(".experts") or (type(module).__name__.endswith("MLP") and not hasattr(module, "experts"))
    ]


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """Returns the parameter's unsharded shape. Under ZeRO-3 a parameter is empty between its uses."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
