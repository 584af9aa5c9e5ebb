"""Find the parts of a model of transformers: its text model, its towers and its experts."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from orchestrator.models.parts import is_tower


def unwrapped(lm: Any) -> Any:
    return lm.get_base_model() if hasattr(lm, "get_base_model") else lm


def path_of(model: nn.Module, part: nn.Module) -> str:
    return str(next(path for path, module in model.named_modules() if module is part))


def text_body(lm: Any) -> tuple[str, Any]:
    """The innermost model that holds the embeddings, with its path. It gives the hidden states."""
    lm = unwrapped(lm)
    table = path_of(lm, lm.get_input_embeddings())
    holders = [
        (path, m) for path, m in lm.named_modules() if isinstance(m, PreTrainedModel) and table.startswith(f"{path}.")
    ]
    return holders[-1] if holders else ("", lm)


def tower_test(lm: Any) -> Callable[[str], bool]:
    """Tells the modules and weights that text does not pass through, by their paths."""
    text_config = lm.config.get_text_config()
    roots = (path for path, m in lm.named_modules() if isinstance(m, PreTrainedModel) and m.config is text_config)
    if not (root := next(roots, "")):
        return is_tower
    ends = (lm.get_input_embeddings(), lm.get_output_embeddings())
    text = tuple(f"{path}." for path in (root, *(path_of(lm, end) for end in ends if end is not None)))
    return lambda path: is_tower(path) or not f"{path}.".startswith(text)


def tied_modules(lm: Any) -> set[str]:
    """The paths of those that share a weight with another."""
    return {name.rpartition(".")[0] for pair in lm.all_tied_weights_keys.items() for name in pair}


def expert_weights(lm: Any) -> list[str]:
    """The tensors that each hold one matrix of every expert in a layer."""
    return [
        name
        for name, weight in lm.named_parameters()
        if len(whole_shape(weight)) == 3 and name.rpartition(".")[0].endswith("experts") and not is_tower(name)
    ]


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """Under ZeRO-3 a parameter is empty between its uses."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
