"""Judge an export by its behaviour: load it in the class that its base's config.json names, and compare logits.

Of a large model the ends and the first layers are run. Every tensor is compared whatever the size.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from orchestrator.messages.errors import OrchError
from orchestrator.models.config import quantisation, read_config
from orchestrator.models.footprint import CHECKED_BYTES
from orchestrator.models.parts import layer_number
from orchestrator.runs.records.training_inputs import USUAL_SETUP
from trainers.export.blueprint import Origin
from trainers.export.merge import give_adapter, grown_to
from trainers.export.rounding import Rounding
from trainers.export.trained_rows import TrainedRows
from trainers.train.adapters import adapter_weights, add_adapters
from trainers.train.base import CPU, Base
from trainers.train.model_parts import tower_test, unwrapped
from trainers.train.rows import rows_in_adapter, tables_of
from trainers.train.stored import StoredWeights, Tensors, as_held, assign, distinct_tensors, hollow

PEFT_PREFIX = "base_model.model."
_PROBE_TOKENS = 12
_LEAST_GAIN = 1e-5  # In nats a token. Less cannot be told from the rounding of fp32.
# Of the logits' length, at the median position: rounding can send a token or two to other experts.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.02}
_MERGE_ROUNDING = 4  # Times that. A merge rounds every weight again.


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


@dataclass
class Witness:
    """Notes the weights on their way to the files, and holds on to those that are `wanted`."""

    wanted: Collection[str] = ()
    digests: dict[str, str] = field(default_factory=dict)
    held: Tensors = field(default_factory=dict)

    def see(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in self.digests:
                raise failed(f"{name} was trained as two tensors, which its config ties together")
            self.digests[name] = _digest(tensor)
            if name in self.wanted:
                self.held[name] = tensor
            yield name, tensor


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
    _compare(*({name: str(tuple(each.shape)) for name, each in side.items()} for side in (adapter, expected)))


def check_adapter(folder: Path, origin: Origin, adapter: Tensors) -> str:
    part = checked_part(origin.base.skeleton(), origin.dtype)
    plain = _load(origin.base, origin.dtype, part)
    tensors = {name: tensor for name, tensor in distinct_tensors(plain).items() if name in part.names}
    with warnings.catch_warnings(action="ignore"):
        loaded = PeftModel.from_pretrained(plain, folder, torch_device="cpu")
    found = get_peft_model_state_dict(loaded, save_embedding_layers=False)
    written = load_file(folder / "adapter_model.safetensors")  # PEFT loads none into the layers that are left out.
    _compare(*({name: _digest(side[name]) for name in adapter if name in side} for side in (adapter, written)))
    held = {name: _digest(tensor) for name, tensor in adapter.items() if not found.get(name, tensor).is_meta}
    _compare(held, {name: _digest(tensor) for name, tensor in found.items() if not tensor.is_meta})
    _compare_logits(
        _logits(loaded, part),
        _logits(_as_trained(origin, origin.dtype, tensors, adapter), part),
        _TOLERANCE[origin.dtype],
    )
    is_stand_in = not (origin.base.weights or origin.base_is_random)
    return _covered(plain, part) + " Random weights stood in for the base's, which were not downloaded." * is_stand_in


class Expected(NamedTuple):
    """What a base and its adapter compute, in fp32: the rounding of narrower sums would hide a small adapter."""

    before: torch.Tensor  # Logits.
    after: torch.Tensor
    rows: TrainedRows
    fit_before: float
    fit_after: float


def expect_of_merge(origin: Origin, adapter: Tensors) -> Expected:
    skeleton = origin.base.skeleton()
    part = checked_part(skeleton, origin.dtype)
    sample = origin.sample if part.layers is None else ()
    rows = TrainedRows.of(sample, origin.recipe.training.objective.sides, skeleton.num_parameters())
    tensors = _read(origin.base, origin.dtype, part)
    plain = _assembled(origin.base, torch.float32, tensors)
    before, fit_before = _logits(plain, part), rows.fit(plain)
    del plain
    trained = _as_trained(origin, torch.float32, tensors, adapter)
    return Expected(before, _logits(trained, part), rows, fit_before, rows.fit(trained))


def check_merge(
    folder: Path, origin: Origin, expected: Expected, witness: Witness, rounding: Rounding
) -> tuple[str, float | None]:
    """Returns what it covered, and the share of the training's gain that is left in 16 bits.

    That is measured on trained rows where the whole model runs here and they show a gain. Otherwise it is None.
    """
    part = checked_part(origin.base.skeleton(), origin.dtype)
    loaded, part = _load_folder(folder, origin, witness, part, torch.float32)
    found, is_narrow = _logits(loaded, part), rounding.at_random or origin.dtype != torch.float32
    spacing = torch.bfloat16 if rounding.at_random and origin.dtype == torch.float32 else origin.dtype
    _compare_logits(found, expected.after, _MERGE_ROUNDING * _TOLERANCE[spacing])
    if _difference(found, expected.after) > max(_TOLERANCE[torch.float32], 10 * _difference(found, expected.before)):
        raise failed("its logits are still the base's")
    gain = expected.fit_after - expected.fit_before
    is_measured = is_narrow and gain > _LEAST_GAIN * expected.rows.trained_tokens
    share = (expected.rows.fit(loaded) - expected.fit_before) / gain if is_measured else None
    return _covered(loaded, part), share


def check_model(folder: Path, origin: Origin, witness: Witness) -> str:
    skeleton = origin.base.skeleton()
    part = checked_part(skeleton, origin.dtype)
    _compare(dict.fromkeys(witness.digests, ""), dict.fromkeys(distinct_tensors(skeleton), ""))
    expected = _logits(_assembled(origin.base, origin.dtype, witness.held), part)
    witness.held.clear()
    loaded, part = _load_folder(folder, origin, witness, part, origin.dtype)
    _compare_logits(_logits(loaded, part), expected, _TOLERANCE[origin.dtype])
    return _covered(loaded, part)


def _load_folder(folder: Path, origin: Origin, witness: Witness, part: Part, dtype: torch.dtype) -> tuple[Any, Part]:
    """Compares its tensors, and returns the part of it that is run."""
    setup = USUAL_SETUP.replace(caps_attention=origin.base.setup.caps_attention)
    exported = Base(
        read_config(str(folder), None), str(folder), setup=setup, sets_towers_apart=origin.base.sets_towers_apart
    )
    try:
        layers = StoredWeights(exported, origin.dtype).layers()
        found = {name: _digest(tensor) for layer in layers for name, tensor in layer.items()}
    except OrchError as error:
        raise failed(str(error).partition(". ")[0]) from error
    _compare(witness.digests, found)
    part = part._replace(names=part.names | (found.keys() - distinct_tensors(origin.base.skeleton()).keys()))
    return _load(exported, dtype, part), part


def _covered(model: Any, part: Part) -> str:
    return f"Checked in {type(unwrapped(model)).__name__}: every tensor, and the logits of {part}."


def _load(base: Base, dtype: torch.dtype, part: Part) -> Any:
    """With plain transformers, where it is small enough and needs no decoding."""
    if part.layers is None and not (base.weights and quantisation(base.settings)):
        return base.load(dtype, CPU, **base.exact_attention())
    if base.weights:
        return _assembled(base, dtype, _read(base, dtype, part))
    model = hollow(base, dtype, drawn=part.names, **base.exact_attention())
    model.tie_weights()
    return model


def _read(base: Base, dtype: torch.dtype, part: Part) -> Tensors:
    shapes = base.skeleton().state_dict()
    layers = StoredWeights(base, dtype).layers(part.names)
    return {name: grown_to(tensor, shapes[name].shape) for layer in layers for name, tensor in layer.items()}


def _assembled(base: Base, dtype: torch.dtype, tensors: Mapping[str, torch.Tensor]) -> Any:
    model = hollow(base, dtype, **base.exact_attention())
    assign(model, {name: as_held(model, name, tensor) for name, tensor in tensors.items()})
    model.tie_weights()
    return model


def _as_trained(origin: Origin, dtype: torch.dtype, tensors: Tensors, adapter: Tensors) -> Any:
    """It takes over the base's tensors, in which the trainer zeroes rows."""
    base = replace(origin.base, weights=None)
    model = _assembled(base, dtype, tensors)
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
def _logits(model: Any, part: Part) -> torch.Tensor:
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


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Adding one number to all of a position's logits changes nothing, so that does not count as their length."""
    found, expected = (each.clamp(-1e4, 1e4) for each in (found, expected))  # Some models rule tokens out with -inf.
    found, expected = (each - each.mean(1, keepdim=True) for each in (found, expected))
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).median())


def _compare_logits(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not (error := _difference(found, expected)) <= tolerance:
        raise failed(f"its logits differ from the trained model's by {error:.1%}")


def _digest(tensor: torch.Tensor) -> str:
    """Of the values: transformers widens some weights as it loads them."""
    digest = xxhash.xxh3_128()
    for piece in torch.split(tensor.detach().flatten(), 1 << 24):
        digest.update(piece.float().numpy().data)
    return f"{tuple(tensor.shape)} {digest.hexdigest()}"


def _compare(trained: Mapping[str, str], loaded: Mapping[str, str]) -> None:
    for name in sorted(loaded.keys() | trained.keys()):
        if name not in trained or name not in loaded:
            raise failed(f"{name} is {'missing' if name in loaded else 'not a weight of this model'}")
        if loaded[name] != trained[name]:
            raise failed(f"{name} does not load as it was trained")
