"""Stands in for a multimodal model's processor in `transformers serve`, since the whole one needs torchvision."""

from typing import Any

import torch
from transformers import AutoTokenizer, BatchFeature

from orchestrator.data.images.decoding import upright_size
from orchestrator.data.images.fetching import fetch
from orchestrator.data.rows.images import ImageRef
from orchestrator.runs.records.training_inputs import ImageProcessor
from trainers.train.images.pixels import Pixels


class PillowProcessor:
    """The gateway has made every image of a request a data URL."""

    def __init__(self, folder: str, processor: ImageProcessor) -> None:
        self.tokenizer, self._pixels = AutoTokenizer.from_pretrained(folder), Pixels(processor)
        self.decode = self.tokenizer.decode

    def apply_chat_template(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        parts = (part for message in messages for part in message["content"] if isinstance(part, dict))
        contents = [fetch(ImageRef(part["url"]))[0] for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(messages, **options | {"tokenize": False})
        if contents:
            layout, tokens = self._pixels.layout, self.tokenizer.special_tokens_map
            first, *rest = text.split(layout.placeholder(tokens))
            texts = (layout.text(upright_size(content), tokens) for content in contents)
            text = first + "".join(image + after for image, after in zip(texts, rest, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return BatchFeature(inputs | self._pixels.model_inputs(ids, contents))
