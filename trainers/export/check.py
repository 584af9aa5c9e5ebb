"""The parts of an export's check, which loads the export as a user would and compares its tensors and logits.

The export is loaded in the class that its base's config.json names. Every tensor is compared, whatever the model's
size. Of a large model, only the embeddings, the first layers and the output layer are run.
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
from trainers.export.merge import pad_rows, set_adapter_weights
from trainers.train.modeling.adapters import adapter_weights, add_adapters
from trainers.train.modeling.base import CPU, Base
from trainers.train.modeling.parts import tower_predicate, unwrap_peft
from trainers.train.modeling.stored_weights import (
    StoredWeights,
    Tensors,
    assign_tensors,
    distinct_tensors,
    model_without_weights,
    to_model_dtype,
)
from trainers.train.modeling.token_rows import embedding_tables, rows_in_adapter

PEFT_PREFIX = "base_model.model."
_PROBE_TOKENS = 12
# These are the largest values of `logit_error` that pass, by the model's dtype.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.02}


class CheckedPart(NamedTuple):
    """The part of a model that the check runs, which is all of a small model."""

    names: set[str]  # These are the names of the part's tensors.
    layers: int | None  # This many of the first layers are run. None means the whole model.
    depth: int  # The whole model has this many layers.

    def __str__(self) -> str:
        return (
            "the whole model"
            if self.layers is None
            else f"the embeddings, {self.layers} of {self.depth} layers and the output"
        )


def failed(reason: str) -> OrchError:
    """Returns the error to raise for an export that fails its check."""
    return OrchError(f"The export failed its check: {reason}. The run's checkpoints are untouched.")


def checked_part(skeleton: Any, dtype: torch.dtype) -> CheckedPart:
    """Returns the part to run: as many of the first layers as fit in CHECKED_BYTES, and at least one."""
    tensors, is_frozen = distinct_tensors(skeleton), tower_predicate(skeleton)
    layer_bytes: Counter[int] = Counter()
    for name, tensor in tensors.items():
        if (number := layer_number(name)) is not None and not is_frozen(name):
            layer_bytes[number] += tensor.numel() * dtype.itemsize
    layers = max(
        1, sum(total <= CHECKED_BYTES for total in accumulate(layer_bytes[number] for number in sorted(layer_bytes)))
    )
    if layers >= len(layer_bytes):
        return CheckedPart(set(tensors), None, len(layer_bytes))
    return CheckedPart({name for name in tensors if (layer_number(name) or 0) < layers}, layers, len(layer_bytes))


def compare_names(origin: Origin, adapter: Tensors) -> None:
    """Fails the check unless the adapter has exactly the tensor names and shapes that its recipe implies."""
    with torch.device("meta"):
        expected = adapter_weights(add_adapters(origin.base.skeleton(), origin.base, origin.recipe))
    compare_tensors(
        *({name: str(tuple(tensor.shape)) for name, tensor in side.items()} for side in (adapter, expected))
    )


def describe_coverage(model: Any, part: CheckedPart) -> str:
    """Returns the sentence that tells the user what the check covered."""
    return f"Checked in {type(unwrap_peft(model)).__name__}: every tensor, and the logits of {part}."


def load_part(base: Base, dtype: torch.dtype, part: CheckedPart) -> Any:
    """Loads a part of a model. Plain transformers does it if the part is the whole model and is not quantised.

    A base without weights gets random ones.
    """
    if part.layers is None and not (base.weights and quantisation(base.settings)):
        return base.load(dtype, CPU, **base.exact_attention())
    if base.weights:
        return assemble_model(base, dtype, read_part(base, dtype, part))
    model = model_without_weights(base, dtype, random_weights=part.names, **base.exact_attention())
    model.tie_weights()
    return model


def read_part(base: Base, dtype: torch.dtype, part: CheckedPart) -> Tensors:
    """Reads a part's tensors from the base's files, with rows of zeros for any tokens that the run added."""
    shapes = base.structure.state_dict()
    layers = StoredWeights(base, dtype).layers(part.names)
    return {name: pad_rows(tensor, shapes[name].shape) for layer in layers for name, tensor in layer.items()}


def assemble_model(base: Base, dtype: torch.dtype, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Builds a model around the given tensors. Its other weights stay on the meta device."""
    model = model_without_weights(base, dtype, **base.exact_attention())
    assign_tensors(model, {name: to_model_dtype(model, name, tensor) for name, tensor in tensors.items()})
    model.tie_weights()
    return model


def assemble_adapted_model(origin: Origin, dtype: torch.dtype, tensors: Tensors, adapter: Tensors) -> Any:
    """Builds the base with its adapter, as the trainer does.

    The model shares `tensors` with the caller. Embedding tables are copied if the adapter trains rows of them, since
    adding such an adapter zeroes those rows.
    """
    base = replace(origin.base, weights=None)
    model = assemble_model(base, dtype, tensors)
    if rows_in_adapter(base, origin.recipe):
        for table in embedding_tables(model):
            table.weight.data = table.weight.data.clone()
    adapted = add_adapters(model, base, origin.recipe)
    set_adapter_weights(adapted, adapter)
    for module in adapted.modules():
        module.cast_input_dtype_enabled = True  # PEFT must cast each input itself, since no autocast is active.
    return adapted


class _EndOfPart(Exception):
    """Ends a forward pass at the first layer that is outside the checked part."""


@torch.no_grad()
def probe_logits(model: Any, part: CheckedPart) -> torch.Tensor:
    """Returns the model's logits for a fixed sequence of tokens.

    If the part is not the whole model, the output layer is applied to the normalised hidden states that enter the first
    layer outside the part.
    """
    lm = unwrap_peft(model.eval())
    vocab_size = lm.config.get_text_config().vocab_size
    tokens = torch.linspace(vocab_size // 50 + 2, vocab_size // 2, _PROBE_TOKENS).long()[None]
    hidden_states: list[torch.Tensor] = []

    def stop(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden_states.append(args[0] if args else kwargs["hidden_states"])
        raise _EndOfPart

    next_layers = [
        module for path, module in lm.named_modules() if layer_number(path) == part.layers and path[-1:].isdigit()
    ]
    hooks = [
        module.register_forward_pre_hook(stop, with_kwargs=True) for module in next_layers if part.layers is not None
    ]
    try:
        logits = lm(input_ids=tokens, use_cache=False).logits
    except _EndOfPart:
        hidden = hidden_states[0].float().reshape(_PROBE_TOKENS, -1)[:, : lm.get_output_embeddings().weight.shape[1]]
        logits = lm.get_output_embeddings()(
            torch.nn.functional.normalize(hidden).to(lm.get_input_embeddings().weight.dtype)
        )
    for hook in hooks:
        hook.remove()
    return logits.float().reshape(_PROBE_TOKENS, -1)  # type: ignore[no-any-return]


def logit_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the distance between two sets of logits, relative to the norm of `expected`, at the median position.

    The median is used because rounding can route a token or two to other experts. Each position's logits are centred
    first, since adding a constant to them changes no probability.
    """
    actual, expected = (
        logits.clamp(-1e4, 1e4) for logits in (actual, expected)
    )  # Some models rule tokens out with -inf.
    actual, expected = (logits - logits.mean(1, keepdim=True) for logits in (actual, expected))
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).median())


def compare_logits(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (error := logit_error(actual, expected)) <= tolerance:
        raise failed(f"its logits differ from the trained model's by {error:.1%}")


def tensor_digest(tensor: torch.Tensor) -> str:
    """Returns a tensor's shape and a hash of its values in fp32, since transformers widens some weights on loading."""
    digest = xxhash.xxh3_128()
    for piece in torch.split(tensor.detach().flatten(), 1 << 24):
        digest.update(piece.float().numpy().data)
    return f"{tuple(tensor.shape)} {digest.hexdigest()}"


def compare_tensors(trained: Mapping[str, str], loaded: Mapping[str, str]) -> None:
    """Fails the check unless both sides have the same tensor names, with the same digest or shape for each."""
    for name in sorted(loaded.keys() | trained.keys()):
        if name not in trained:
            raise failed(f"{name} is missing")  # The loaded model has this weight, and the export gave it no value.
        if name not in loaded:
            raise failed(f"{name} is not a weight of this model")
        if loaded[name] != trained[name]:
            raise failed(f"{name} does not load as it was trained")


@contextmanager
def load_errors_as_failures() -> Iterator[None]:
    """Turns any exception from loading an export into a failure of its check."""
    try:
        yield
    except OrchError:
        raise
    except Exception as error:  # Each of transformers' model classes can raise errors of its own.
        raise failed(f"it does not load: {error}") from error
