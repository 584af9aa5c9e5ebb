"""Runs the vision tower on a micro-batch's images, and builds the inputs of the text model around its output.

A frozen tower is a model of its own, which no engine knows of. So it is never sharded, and ranks with different images,
or none, need not wait for each other. A tower that learns stays in the trained model.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from PIL import Image

from orchestrator.data.images.decoding import as_png
from orchestrator.data.prepared.shards import StoredImage
from orchestrator.messages.errors import OrchError
from orchestrator.models.footprint import PATCHES_PER_PASS
from orchestrator.models.parts import is_vision
from trainers.train.batches import MicroBatch
from trainers.train.hardware import on_device
from trainers.train.images.pixels import Pixels, TowerInputs
from trainers.train.kernels.image_attention import ImageBlocks
from trainers.train.modeling.base import Base
from trainers.train.modeling.parts import tower_predicate
from trainers.train.modeling.stored_weights import StoredWeights, assign_tensors, model_without_weights
from trainers.train.parallel.context import ContextGroup


def remove_towers(lm: Any) -> None:
    """Frees the towers of a model whose frozen tower is loaded apart."""
    is_tower = tower_predicate(lm)
    for name, _ in list(lm.model.named_children()):
        if is_tower(f"model.{name}"):
            setattr(lm.model, name, None)


def load_frozen_tower(base: Base, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the base's multimodal model with no weights but those of its vision tower."""
    with replace(base, weights=base.weights or base.unloaded_weights).on_disk(dtype) as saved:
        lm = model_without_weights(saved.without_new_tokens(), dtype, device)
        is_tower = tower_predicate(lm)
        names = {name for name in lm.state_dict() if is_tower(name) and is_vision(name)}
        for tensors in StoredWeights(saved, dtype, device).layers(names):
            # A loaded weight can lie in its file at an alignment that changes BLAS's sums.
            assign_tensors(lm, {name: tensor.clone() for name, tensor in tensors.items()})
    return lm.model.requires_grad_(False).eval()


class VisionTower:
    """`model` is the multimodal model without its output layer. With `in_step`, every rank runs it equally often."""

    def __init__(self, model: Any, pixels: Pixels, *, learns: bool, in_step: bool) -> None:
        self._model, self.pixels, self._learns, self._in_step = model, pixels, learns, in_step
        self._text_config = model.config.text_config
        model.config.vision_config._attn_implementation = "sdpa"

    def text_inputs(self, batch: MicroBatch, body: Any, context: ContextGroup) -> dict[str, Any]:
        """Returns the arguments for the text model `body`. Under context parallelism they cover this rank's stretch.

        A batch without images is embedded here too. ZeRO-3 hangs if ranks run their modules in different orders.
        """
        images = [image for example in batch.examples for image in example.images]
        device, stretch = batch.tokens.device, batch.tokens.shape[1]
        places = self._places(batch)
        features = self._features(images, batch) if images or self._in_step else None
        first, end = np.searchsorted(places, (stretch * context.rank, stretch * (context.rank + 1))).tolist()
        own = on_device(places[first:end] - stretch * context.rank, device)
        # Gemma 4 has embeddings for each layer too, in which an image's tokens count as padding.
        tokens = batch.tokens.index_fill(1, own, getattr(self._text_config, "pad_token_id", None) or 0)
        embeddings = body.get_input_embeddings()(tokens)
        deeper: list[torch.Tensor] = []
        if features is not None:
            output, *deeper = torch.split(features[first:end].to(embeddings.dtype), embeddings.shape[-1], -1)
            embeddings = embeddings.index_copy(1, own, output[None])
        inputs = {"inputs_embeds": embeddings, "position_ids": batch.positions}
        if deeper:  # Qwen3-VL adds the outputs of some of the tower's layers to those of its first text layers.
            is_image = torch.zeros_like(tokens, dtype=torch.bool).index_fill(1, own, True)
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        if getattr(body, "hidden_size_per_layer_input", 0):
            inputs["per_layer_inputs"] = body.get_per_layer_inputs(tokens, None)
        if images and hasattr(self._model, "get_rope_index"):
            inputs["position_ids"] = on_device(context.own(self._grid_positions(batch), -1).numpy(), device)
        return inputs

    def blocks(self, batch: MicroBatch) -> ImageBlocks | None:
        """Returns the stretches of the row whose tokens all attend to each other, as an image's do in Gemma."""
        kind = self._model.config.model_type
        if kind != "gemma3" and getattr(self._text_config, "use_bidirectional_attention", None) != "vision":
            return None
        places = self._places(batch)
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(places) else []
        spans = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
        return ImageBlocks(spans, in_full_layers=kind != "gemma4", window_applies=kind != "gemma4_unified")

    def _places(self, batch: MicroBatch) -> NDArray[np.int64]:
        """Returns the positions in the whole row that the tower fills. An example without images has none."""
        examples = zip(accumulate(batch.lengths, initial=0), batch.examples, strict=False)
        places = (
            start + np.flatnonzero(one.tokens == self.pixels.image_token) for start, one in examples if one.images
        )
        return np.concatenate([np.zeros(0, np.int64), *places])

    def _grid_positions(self, batch: MicroBatch) -> torch.Tensor:
        """Returns each token's position in time, height and width, as Qwen counts them within an example."""
        parts = [torch.arange(length).expand(3, 1, -1) for length in batch.lengths]
        patch = self._model.config.vision_config.patch_size
        for number, example in ((number, one) for number, one in enumerate(batch.examples) if one.images):
            tokens, sizes = torch.as_tensor(example.tokens)[None], (image.size for image in example.images)
            grids = [(1, size.height // patch, size.width // patch) for size in map(self.pixels.layout.scaled, sizes)]
            types = (tokens == self.pixels.image_token).long()
            parts[number], _ = self._model.get_rope_index(
                tokens, mm_token_type_ids=types, image_grid_thw=torch.tensor(grids)
            )
        return torch.cat(parts, -1)

    def _features(self, images: Sequence[StoredImage], batch: MicroBatch) -> torch.Tensor:
        """Returns the tower's output for the images, one row for each token. An image that recurs is read once."""
        layout, device, by_image = self.pixels.layout, batch.tokens.device, dict[StoredImage, torch.Tensor]()
        passes = list(self._passes(images))
        extra_passes = self._extra_passes(len(passes), device)  # The ranks must agree before any gathers a weight.
        for group in passes:
            assert batch.load_image
            output = self._run(list(map(batch.load_image, group)), device)
            counts = [layout.cost(image.size).features for image in group]
            if len(output) != sum(counts):
                raise OrchError(
                    f"The vision tower gives {len(output):,} tokens where its processor gives {sum(counts):,}. "
                    "The model's processor files do not fit its config.json. Copy them again."
                )
            by_image |= dict(zip(group, torch.split(output, counts), strict=True))
        # ZeRO gathers weights and reduces gradients on all ranks together, so a rank with fewer passes reads a blank
        # image. None of that output is used, and it only leads the backward pass through the tower.
        blanks = [self._run([self._blank()], device)[:0] for _ in range(extra_passes)]
        return torch.cat([*(by_image[image] for image in images), *blanks])

    def _passes(self, images: Sequence[StoredImage]) -> Iterator[list[StoredImage]]:
        """Yields the distinct images in groups of limited size, which bounds the memory of a frozen tower."""
        layout, group, patches = self.pixels.layout, list[StoredImage](), 0
        for image in dict.fromkeys(images):
            own = layout.cost(image.size).patches
            if group and (layout.joins_along is None or patches + own > PATCHES_PER_PASS):
                yield group
                group, patches = [], 0
            group, patches = [*group, image], patches + own
        yield from [group] if group else ()

    def _extra_passes(self, passes: int, device: torch.device) -> int:
        if not self._in_step:
            return 0
        dist.all_reduce(most := torch.tensor(max(1, passes), device=device), dist.ReduceOp.MAX)
        return int(most) - passes

    def _blank(self) -> TowerInputs:
        return self.pixels.of([as_png(Image.new("RGB", (64, 64), "white"))])

    def _run(self, inputs: Sequence[TowerInputs], device: torch.device) -> torch.Tensor:
        with ExitStack() as modes:
            if not self._learns:
                modes.enter_context(torch.no_grad())
                modes.enter_context(torch.autocast(device.type, enabled=False))
            output = self._model.get_image_features(**self.pixels.joined(inputs, device), return_dict=True)
        last = output.pooler_output
        last = last.flatten(0, -2) if isinstance(last, torch.Tensor) else torch.cat(last)
        return torch.cat([last, *(getattr(output, "deepstack_features", None) or ())], -1)
