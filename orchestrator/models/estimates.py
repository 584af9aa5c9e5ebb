"""The layers of an architecture that has no formula: from its weights' headers, or else roughly from its config."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from orchestrator.models.architecture import Experts, Layer, Linear
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.parts import is_attention, is_expert, layer_number
from orchestrator.models.weights import StoredTensor

_USUAL_HEAD_DIM = 64
_USUAL_STATE = 16
_MOST_PER_TOKEN = 8  # Experts, where the config does not say.
_WIDEST_FILTER = 8  # A tensor of three dimensions is a convolution's if the last is no longer, and else experts'.
_RECURRENT = ("A_log", "time_decay", "dt_bias", "recurrent_param")


def layers_from_headers(keys: Dimensions, tensors: Mapping[str, StoredTensor]) -> Iterator[Layer]:
    """`tensors` are those of the text model's layers."""
    by_layer: dict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        by_layer[layer_number(name)][name] = tensor
    hidden = keys.need("hidden")
    for members in by_layer.values():
        routed = {name: each.params for name, each in members.items() if _is_routed(name, each)}
        matrices = {name: each for name, each in members.items() if len(each.shape) == 2 and name not in routed}
        mixer = tuple(_linear(name, each, hidden) for name, each in matrices.items() if is_attention(name))
        dense = tuple(_linear(name, each, hidden) for name, each in matrices.items() if not is_attention(name))
        experts = _experts(keys, sum(routed.values()))
        counted = sum(each.params for each in mixer + dense) + 3 * hidden * experts.ffn * experts.number
        rest = sum(each.params for each in members.values()) - counted
        yield _layer(keys, mixer, dense, experts, rest, recurs=any(name.endswith(_RECURRENT) for name in members))


def layers_from_config(keys: Dimensions, scale: float) -> Iterator[Layer]:
    """Llama's layers, with every one sparse in a mixture, and heavier by `scale`."""
    hidden, number = keys.need("hidden"), keys.find("experts")
    width = max(hidden, keys.find("heads") * keys.find("head_dim"))
    ffn = keys.find("ffn") or 4 * hidden
    mixer = *(Linear(name, hidden, width) for name in ("q_proj", "k_proj", "v_proj")), Linear("o_proj", width, hidden)
    dense = Linear("gate_proj", hidden, ffn), Linear("up_proj", hidden, ffn), Linear("down_proj", ffn, hidden)
    experts = _experts(keys, math.ceil(scale * number * 3 * hidden * (keys.find("expert_ffn") or ffn)))
    rest = math.ceil((scale - 1) * sum(linear.params for linear in mixer + dense))
    layer = _layer(keys, mixer, dense, experts, rest, recurs=bool(keys.find("state", "linear_key_head_dim")))
    pattern = keys.listed("layers_block_type") or str(keys.given.get("hybrid_override_pattern") or "")
    yield from [layer] * (keys.find("layers") or len(pattern) or keys.need("layers"))


def _is_routed(name: str, tensor: StoredTensor) -> bool:
    return is_expert(name) or (len(tensor.shape) == 3 and min(tensor.shape[1:]) > _WIDEST_FILTER)


def _linear(name: str, tensor: StoredTensor, hidden: int) -> Linear:
    """bitsandbytes stores a matrix as one column."""
    inputs = hidden if tensor.dtype == "U8" else tensor.shape[1]
    return Linear(name.removesuffix(".weight").rpartition(".")[2], inputs, tensor.params // max(1, inputs))


def _experts(keys: Dimensions, params: int) -> Experts:
    if not params:
        return Experts()
    number = keys.find("experts") or 1
    per_token = min(number, keys.find("per_token") or _MOST_PER_TOKEN)
    return Experts(number, per_token, params // (3 * number * keys.need("hidden")))


def _layer(
    keys: Dimensions, mixer: tuple[Linear, ...], dense: tuple[Linear, ...], experts: Experts, rest: int, *, recurs: bool
) -> Layer:
    hidden = keys.need("hidden")
    heads = keys.find("heads") or max(1, hidden // _USUAL_HEAD_DIM)
    widest = max((linear.outputs for linear in mixer + dense), default=hidden)
    recurrent = max(2 * hidden, widest // 2) * (keys.find("state") or _USUAL_STATE) * recurs
    width = max(hidden, heads * keys.find("head_dim"))
    return Layer(mixer, dense, heads, width, width, widest, experts, other_params=rest, recurrent=recurrent)
