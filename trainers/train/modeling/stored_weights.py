"""Reads a model's files one layer at a time, as transformers would load them, and decodes quantised weights."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig, load_state_dict
from transformers.quantizers.auto import AutoHfQuantizer, AutoQuantizationConfig

from orchestrator.messages.errors import OrchError
from orchestrator.models.config import DEQUANTISED_FORMATS, quantisation, quantisation_settings
from orchestrator.models.download import download_files
from orchestrator.models.files import model_file
from orchestrator.models.parts import layer_number
from orchestrator.models.weights import WeightFiles
from trainers.session.failures import recognise_error
from trainers.train.modeling.base import CPU, Base, reporting_load_errors

Tensors = dict[str, torch.Tensor]
_BNB_STATE = ".quant_state.bitsandbytes__"


class NameMapping:
    """Maps the tensor names in a model's files to its parameter names, as transformers does."""

    def __init__(self, model: Any, quantizer: Any = None) -> None:
        self.transforms = get_model_conversion_mapping(model, None, quantizer)
        self._prefix, self.expected = model.base_model_prefix, model.state_dict()
        self._kinds = [
            [transform for transform in self.transforms if isinstance(transform, kind)]
            for kind in (WeightRenaming, WeightConverter)
        ]

    def in_model(self, stored: str) -> str | None:
        """Returns the model's name for a stored tensor, or None if the model has no such tensor."""
        for renamings, converters in (self._kinds, ([], [])):
            name, _ = rename_source_key(stored, renamings, converters, self._prefix, self.expected)
            if name in self.expected:
                return str(name)
        return None


class StoredWeights:
    """The weights in a base's files, which are read a layer at a time.

    A layer is all the tensors whose names have the same first number. Tensors with no number form the layer `None`.
    """

    def __init__(self, base: Base, dtype: torch.dtype, device: torch.device = CPU) -> None:
        assert base.weights
        self._base, self._where, self._device = base, base.weights, device
        self._model = model = base.skeleton(dtype, with_new_tokens=False)
        quantizer = _decoder(base.settings)
        self._naming, self._quantisation = NameMapping(model, quantizer), quantizer and quantizer.quantization_config
        self._config = LoadStateDictConfig(
            dtype=dtype,
            dtype_plan=model._get_dtype_plan(dtype),
            hf_quantizer=quantizer,
            weight_mapping=self._naming.transforms,
            device_map={"": device},
        )

    @cached_property
    def _files(self) -> dict[str, str]:
        """Maps each stored tensor's name to the file that holds it."""
        index = WeightFiles(self._where, self._base.revision).index()
        if index is None:
            raise OrchError(f"{self._where} holds no weights (model.safetensors).")
        return index if isinstance(index, dict) else dict.fromkeys(self._open(index), index)

    @cached_property
    def _model_names(self) -> dict[str, str | None]:
        """Maps each stored name to the model's name. bitsandbytes' scales map to the name of their weight."""
        packed = {name.partition(_BNB_STATE)[0] for name in self._files if _BNB_STATE in name}
        owners = {name: name[: name.find(".weight.") + 7] for name in self._files if ".weight." in name}
        return {
            name: self._naming.in_model(owners[name] if owners.get(name) in packed else name) for name in self._files
        }

    @property
    def packed(self) -> set[str | None]:
        """The model's names for the weights that bitsandbytes saved in 4 bits."""
        return {model_name for name, model_name in self._model_names.items() if _BNB_STATE in name}

    @property
    def unused_tensors(self) -> list[str]:
        """The stored tensors that transformers does not load, such as a layer for multi-token prediction."""
        return [name for name, model_name in self._model_names.items() if model_name is None]

    def raw(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields these tensors exactly as they are stored."""
        return ((name, tensor[...]) for name, tensor in self._slices(names).items())

    def layers(self, wanted: Collection[str] | None = None) -> Iterator[Tensors]:
        """Yields each layer's tensors by the model's names, beginning with the layer `None`.

        A tied weight appears only under the name that the others are tied to.
        """
        by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name, model_name in self._model_names.items():
            if model_name and (wanted is None or model_name in wanted):
                by_layer[layer_number(model_name)].append(name)
        missing = set(distinct_tensors(self._model) if wanted is None else wanted)
        for number in sorted(by_layer, key=lambda number: -1 if number is None else number):
            tensors = self._convert(by_layer[number])
            missing -= tensors.keys()
            yield tensors
        self._base.refuse_missing(missing)

    def _convert(self, names: list[str]) -> Tensors:
        model, tied = self._model, self._model.all_tied_weights_keys
        slices = _decode_4_bit(self._slices(names))
        if block := getattr(self._quantisation, "weight_block_size", None):
            slices = _decode_partial_blocks(slices, block)
        with reporting_load_errors(self._where), warnings.catch_warnings(action="ignore"):
            report, _ = convert_and_load_state_dict_in_model(model, slices, self._config)
        if machine_error := next(filter(recognise_error, map(str, report.conversion_errors.values())), None):
            # The machine has failed, such as by running out of memory. The files are not at fault.
            raise RuntimeError(machine_error)
        if faults := [*report.conversion_errors, *(name for name, *_ in report.mismatched_keys)]:
            raise OrchError(f"{faults[0]} in {self._where} does not fit the model that its config.json describes.")
        tensors: Tensors = {}
        for name, tensor in model.state_dict().items():
            if name not in report.missing_keys:
                assign_tensors(model, {name: self._naming.expected[name]})
                # The decoders of quantised formats choose their own device and precision.
                held = to_model_dtype(model, name, tensor).to(self._device)
                if (other := tensors.setdefault(tied.get(name, name), held)) is not held and not other.equal(held):
                    raise OrchError(
                        f"{self._where} stores {name} apart from the weight that its config.json ties it to. "
                        "Set tie_word_embeddings to false there."
                    )
        return tensors

    def _slices(self, names: Iterable[str]) -> dict[str, Any]:
        names = list(names)
        download_files(self._where, self._base.revision, needed := {self._files[name] for name in names})
        files = {file: self._open(file) for file in needed}
        return {name: files[self._files[name]][name] for name in names}

    def _open(self, file: str) -> dict[str, Any]:
        path = model_file(self._where, self._base.revision, file)
        with reporting_load_errors(self._where):
            if not file.endswith(".safetensors"):
                return dict(load_state_dict(str(path)))
            opened: Any = safe_open(path, "pt")
            return {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118


def _decoder(settings: Mapping[str, Any]) -> Any:
    """Returns transformers' quantizer, set to decode, if the weights are saved in MXFP4 or FP8."""
    if quantisation(settings) not in DEQUANTISED_FORMATS:
        return None
    saved = quantisation_settings(settings)
    return AutoHfQuantizer.from_config(
        AutoQuantizationConfig.from_dict(saved | {"dequantize": True}), pre_quantized=True
    )


def _decode_4_bit(slices: dict[str, Any]) -> dict[str, Any]:
    """Returns the tensors with bitsandbytes' 4-bit matrices decoded, which transformers does only to a whole model."""
    for name in [name.partition(_BNB_STATE)[0] for name in slices if _BNB_STATE in name]:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = {key: slices.pop(key)[...] for key in list(slices) if key.startswith(f"{name}.")}
        packed = slices[name][...].view(torch.uint8).reshape(-1, 1)
        slices[name] = dequantize_4bit(packed, QuantState.from_dict(state, CPU))
    return slices


def _decode_partial_blocks(slices: dict[str, Any], block: tuple[int, int]) -> dict[str, Any]:
    """Decodes FP8 matrices whose last blocks are partial, as in DeepSeek, since transformers cannot."""
    for name in [name for name in slices if f"{name}_scale_inv" in slices]:
        weight = slices[name][...]
        if weight.ndim == 2 and (weight.shape[0] % block[0] or weight.shape[1] % block[1]):
            scales = slices.pop(f"{name}_scale_inv")[...].float()
            scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            slices[name] = weight.float() * scales[: weight.shape[0], : weight.shape[1]]
    return slices


def to_model_dtype(model: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in the precision that this model would load it in. Some classes keep a few weights in fp32."""
    path, _, leaf = name.rpartition(".")
    model_dtype = getattr(model.get_submodule(path), leaf).dtype
    stays_fp32 = any(re.search(pattern, name) for pattern in model._get_dtype_plan(model.config.dtype))
    return tensor.to(torch.float32 if stays_fp32 else model_dtype) if tensor.is_floating_point() else tensor


def distinct_tensors(model: Any) -> Tensors:
    """Returns the model's weights and stored buffers. A tied weight appears only under the name that it is tied to."""
    return {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}


def assign_tensors(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Replaces the model's tensors of these names, without copying them."""
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        is_weight = leaf in module._parameters
        setattr(module, leaf, nn.Parameter(tensor, tensor.is_floating_point()) if is_weight else tensor)


def model_without_weights(
    base: Base, dtype: torch.dtype, device: torch.device = CPU, random_weights: Collection[str] = (), **options: Any
) -> Any:
    """Returns a meta-device model that can run once it is assigned weights.

    The buffers that no file holds are computed. The tensors that `random_weights` names are given random values.
    """
    model = base.skeleton(dtype, **options)
    wanted = dict(model.named_non_persistent_buffers()) | {
        name: tensor for name, tensor in model.state_dict().items() if name in random_weights
    }
    assign_tensors(model, {name: torch.zeros_like(tensor, device=device) for name, tensor in wanted.items()})
    torch.manual_seed(base.seed)
    model.initialize_weights()
    return model
