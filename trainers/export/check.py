"""Judge an export by its behaviour: load it in the class that its base's config.json names, and compare logits.

Of a large model the ends and the first layers are run. Every tensor is compared whatever the size.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import xxhash

from orchestrator.messages.errors import OrchError
from orchestrator.models.config import quantisation
from orchestrator.models.footprint import CHECKED_BYTES
from orchestrator.models.parts import layer_number
from trainers.export.blueprint import Origin
from trainers.export.merge import give_adapter, grown_to
from trainers.train.adapters import adapter_weights, add_adapters
from trainers.train.base import CPU, Base
from trainers.train.model_parts import tower_test, unwrapped
from trainers.train.rows import rows_in_adapter, tables_of
from trainers.train.stored import StoredWeights, Tensors, as_held, assign, distinct_tensors, hollow

PEFT_PREFIX = "base_model.model."
_PROBE_TOKENS = 12
# Of the logits' length, at the median position: rounding can send a token or two to other experts.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.02}


class Part(NamedTuple):
    names: set[str]
    layers: int | None  # None for the whole model.
    depth: int

    def __str__(self) -> str:
        return (
            "the whole model"
            if self.layers is None
            else f"the embeddings, {self.layers} of {self.depth} layers and the output"
        )


def failed(reason: str) -> OrchError:
    return OrchError(f"The export failed its check: {reason}. The run's checkpoints are untouched.")


def checked_part(skeleton: Any, dtype: torch.dtype) -> Part:
    tensors, is_frozen = distinct_tensors(skeleton), tower_test(skeleton)
    sizes: Counter[int] = Counter()
    for name, tensor in tensors.items():
        if (number := layer_number(name)) is not None and not is_frozen(name):
            sizes[number] += tensor.numel() * dtype.itemsize
    layers = max(1, sum(total <= CHECKED_BYTES for total in accumulate(sizes[number] for number in sorted(sizes))))
    if layers >= len(sizes):
        return Part(set(tensors), None, len(sizes))
    return Part({name for name in tensors if (layer_number(name) or 0) < layers}, layers, len(sizes))


def compare_names(origin: Origin, adapter: Tensors) -> None:
    with torch.device("meta"):
        expected = adapter_weights(add_adapters(origin.base.skeleton(), origin.base, origin.recipe))
    compare_tensors(*({name: str(tuple(each.shape)) for name, each in side.items()} for side in (adapter, expected)))


def describe_coverage(model: Any, part: Part) -> str:
    return f"Checked in {type(unwrapped(model)).__name__}: every tensor, and the logits of {part}."


def load_part(base: Base, dtype: torch.dtype, part: Part) -> Any:
    """With plain transformers, where it is small enough and needs no decoding."""
    if part.layers is None and not (base.weights and quantisation(base.settings)):
        return base.load(dtype, CPU, **base.exact_attention())
    if base.weights:
        return assemble_model(base, dtype, read_part(base, dtype, part))
    model = hollow(base, dtype, drawn=part.names, **base.exact_attention())
    model.tie_weights()
    return model


def read_part(base: Base, dtype: torch.dtype, part: Part) -> Tensors:
    shapes = base.skeleton().state_dict()
    layers = StoredWeights(base, dtype).layers(part.names)
    return {name: grown_to(tensor, shapes[name].shape) for layer in layers for name, tensor in layer.items()}


def assemble_model(base: Base, dtype: torch.dtype, tensors: Mapping[str, torch.Tensor]) -> Any:
    model = hollow(base, dtype, **base.exact_attention())
    assign(model, {name: as_held(model, name, tensor) for name, tensor in tensors.items()})
    model.tie_weights()
    return model


def assemble_adapted_model(origin: Origin, dtype: torch.dtype, tensors: Tensors, adapter: Tensors) -> Any:
    """It takes over the base's tensors, in which the trainer zeroes rows."""
    base = replace(origin.base, weights=None)
    model = assemble_model(base, dtype, tensors)
    if rows_in_adapter(base, origin.recipe):
        for table in tables_of(model):
            table.weight.data = table.weight.data.clone()
    adapted = add_adapters(model, base, origin.recipe)
    give_adapter(adapted, adapter)
    for module in adapted.modules():
        module.cast_input_dtype_enabled = True  # There is no autocast here.
    return adapted


class _FarEnough(Exception):
    pass


@torch.no_grad()
def probe_logits(model: Any, part: Part) -> torch.Tensor:
    """Of a part: what the output makes of the first hidden states that a layer beyond it would get."""
    lm = unwrapped(model.eval())
    size = lm.config.get_text_config().vocab_size
    tokens = torch.linspace(size // 50 + 2, size // 2, _PROBE_TOKENS).long()[None]
    reached: list[torch.Tensor] = []

    def stop(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        reached.append(args[0] if args else options["hidden_states"])
        raise _FarEnough

    beyond = [
        module for path, module in lm.named_modules() if layer_number(path) == part.layers and path[-1:].isdigit()
    ]
    hooks = [module.register_forward_pre_hook(stop, with_kwargs=True) for module in beyond if part.layers is not None]
    try:
        logits = lm(input_ids=tokens, use_cache=False).logits
    except _FarEnough:
        hidden = reached[0].float().reshape(_PROBE_TOKENS, -1)[:, : lm.get_output_embeddings().weight.shape[1]]
        logits = lm.get_output_embeddings()(
            torch.nn.functional.normalize(hidden).to(lm.get_input_embeddings().weight.dtype)
        )
    for hook in hooks:
        hook.remove()
    return logits.float().reshape(_PROBE_TOKENS, -1)  # type: ignore[no-any-return]


def logit_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Adding one number to all of a position's logits changes nothing, so that does not count as their length."""
    found, expected = (each.clamp(-1e4, 1e4) for each in (found, expected))  # Some models rule tokens out with -inf.
    found, expected = (each - each.mean(1, keepdim=True) for each in (found, expected))
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).median())


def compare_logits(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (error := logit_error(found, expected)) <= tolerance:
        raise failed(f"its logits differ from the trained model's by {error:.1%}")


def tensor_digest(tensor: torch.Tensor) -> str:
    """Of the values: transformers widens some weights as it loads them."""
    digest = xxhash.xxh3_128()
    for piece in torch.split(tensor.detach().flatten(), 1 << 24):
        digest.update(piece.float().numpy().data)
    return f"{tuple(tensor.shape)} {digest.hexdigest()}"


def compare_tensors(trained: Mapping[str, str], loaded: Mapping[str, str]) -> None:
    for name in sorted(loaded.keys() | trained.keys()):
        if name not in trained or name not in loaded:
            raise failed(f"{name} is {'missing' if name in loaded else 'not a weight of this model'}")
        if loaded[name] != trained[name]:
            raise failed(f"{name} does not load as it was trained")


@contextmanager
def load_errors_as_failures() -> Iterator[None]:
    try:
        yield
    except OrchError:
        raise
    except Exception as error:  # It runs any of transformers' classes.
        raise failed(f"it does not load: {error}") from error
