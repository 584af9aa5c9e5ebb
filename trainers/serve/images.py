"""Checks the images of a request, and gives them to the server as training gave them to the model.

The servers themselves would fetch any URL or file that a request names, turn transparency black, or leave out in
silence what their model cannot read.
"""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.data.images.decoding import as_png, decode
from orchestrator.data.images.fetching import download, fetch
from orchestrator.data.images.loading import naming
from orchestrator.data.rows.images import IMAGE_PART_TYPES, MAX_IMAGES, ImageRef, image_in, is_media
from orchestrator.messages.errors import InputError
from orchestrator.models.images import Size, UnfitImage, layout_of
from orchestrator.runs.records.training_inputs import ImageProcessor


@dataclass(frozen=True)
class RequestImages:
    processor: ImageProcessor | str  # A text says why the model can be given no images.
    fetches_urls: bool = False

    def rewrite(self, request: dict[str, Any]) -> bool:
        """Makes each image a data URL of its upright pixels, and returns whether there was one.

        Raises InputError for a part that the model cannot be given.
        """
        parts = [(str(part.get("type")), part) for part in _parts(request)]
        if media := next((kind for kind, _ in parts if is_media(kind)), None):
            raise InputError(f"This server takes no sound or video, and the request has a part of the type {media}.")
        if any(part.get("images") for _, part in parts):
            raise InputError("A message has the key `images`. Give each image as a content part of the type image_url.")
        if len(images := [(kind, part) for kind, part in parts if kind in IMAGE_PART_TYPES]) > MAX_IMAGES:
            raise InputError(f"A request may have {MAX_IMAGES} images.")
        for number, (kind, part) in enumerate(images, 1):
            url = self._as_trained(ImageRef(image_in(part) or ""), f"Image {number}")
            part.clear()
            part |= (
                {"type": kind, "image_url": url, "detail": "auto"}
                if kind == "input_image"
                else {"type": "image_url", "image_url": {"url": url}}
            )
        return bool(images)

    def _as_trained(self, image: ImageRef, where: str) -> str:
        if isinstance(self.processor, str):
            raise InputError(f"The request has an image, but {self.processor}.")
        with naming(image, where):
            if self.fetches_urls and str(image.value).startswith(("http://", "https://")):
                content = download(str(image.value))
            elif str(image.value).startswith("data:"):
                content, _ = fetch(image)
            else:
                raise UnfitImage("is no data URL. Other URLs are fetched only for a run that sets data.fetch_urls")
            pixels, layout = decode(content), layout_of(self.processor)
            layout.cost(size := Size(*pixels.size))
            pixels = pixels.resize(layout.stored_size(size), layout.filter)
        return "data:image/png;base64," + base64.b64encode(as_png(pixels)).decode()


def _parts(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the content parts of a request for a chat completion or for a response."""

    def objects(value: Any) -> list[dict[str, Any]]:
        return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

    for message in objects(request.get("messages")) + objects(request.get("input")):
        yield message  # A request for a response may list parts without a message around them.
        yield from objects(message.get("content")) + objects(message.get("output"))
