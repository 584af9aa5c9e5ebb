"""Turns image files into a vision tower's inputs, with the model's own processor in the form that needs only Pillow.

That form gives the same pixels on every machine, whether or not torchvision is installed.
"""

import copy
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from orchestrator.data.images.decoding import decode
from orchestrator.models.images import layout_of
from orchestrator.runs.records.training_inputs import ImageProcessor

TowerInputs = dict[str, torch.Tensor]


class Pixels:
    def __init__(self, processor: ImageProcessor) -> None:
        self.layout, self.image_token = layout_of(processor), processor.image_token
        settings = copy.deepcopy(self.layout.pillow_settings)
        self._processor = pkgutil.resolve_name(self.layout.pillow_class).from_dict(settings)

    def of(self, contents: Sequence[bytes]) -> TowerInputs:
        """Returns the inputs for these images together."""
        outputs = self._processor(list(map(decode, contents)), return_tensors="pt")
        return {name: outputs[name].bool() if "mask" in name else outputs[name] for name in self.layout.tower_inputs}

    def joined(self, inputs: Sequence[TowerInputs], device: torch.device) -> TowerInputs:
        """Returns the inputs of single images as one batch on the device."""
        dimension = self.layout.joins_along or 0
        return {name: torch.cat([each[name].to(device) for each in inputs], dimension) for name in inputs[0]}

    def model_inputs(self, tokens: torch.Tensor, contents: Sequence[bytes]) -> dict[str, Any]:
        """Returns what a whole model takes beside rows of tokens that show these images."""
        if not contents:
            return {}
        token_types = {name: (tokens == self.image_token).long() for name in filter(None, [self.layout.token_types])}
        return token_types | {name: tensor.to(tokens.device) for name, tensor in self.of(contents).items()}
