"""Store each image of the prepared data once. The images' files lie end to end in packs, which are read by range."""

import json
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.shards import IMAGES_KEY, FlaggedTokens, ImagePack, StoredImage
from orchestrator.data.tokenizing.image_tokens import ImageTokens
from orchestrator.models.images import Cost
from orchestrator.runs.records.training_inputs import ImageCounts
from orchestrator.text.json_line import as_json_line

PACK_BYTES = 1 << 25


def count_images(counts: ImageCounts, costs: Sequence[Cost], *, is_trained: bool) -> ImageCounts:
    """Returns the counts with the images of one more sequence."""
    trained = costs if is_trained else ()
    return counts.replace(
        shown=counts.shown + len(trained),
        features=counts.features + sum(cost.features for cost in trained),
        patches=counts.patches + sum(cost.patches for cost in trained),
        attended=counts.attended + sum(cost.patches**2 // cost.tiles for cost in trained),
        most_patches=max(counts.most_patches, *(cost.patches for cost in costs), 0),
        most_patches_in_sequence=max(counts.most_patches_in_sequence, sum(cost.patches for cost in costs)),
    )


class PackWriter:
    """Writes packs into a folder. The list of its images is kept on the disk, so memory does not grow with them."""

    def __init__(self, folder: Path, tokens: ImageTokens) -> None:
        self._tokens = tokens
        self.counts: ImageCounts | None = None
        self._folder, self._pack, self._packs = folder, bytearray(), list[ImagePack]()
        self._listed = sqlite3.connect("")  # This is a temporary file.
        self._listed.execute("CREATE TABLE images (hash TEXT PRIMARY KEY, pack INTEGER, start INTEGER)")
        self._images = self._n_bytes = 0

    def attach(self, attachment: bytes, images: Sequence[LoadedImage]) -> bytes:
        """Stores an example's images, and returns its attachment with them listed."""
        if not images:
            return attachment
        self.counts = self.counts or ImageCounts()
        return as_json_line(json.loads(attachment or "{}") | {IMAGES_KEY: list(map(self._add, images))})

    def count(self, sequence: FlaggedTokens, *, is_trained: bool) -> None:
        """Adds the images of a finished sequence to `counts`."""
        if self.counts:
            listed = (json.loads(text).get(IMAGES_KEY, ()) for text in shards.detach(sequence)[1].values())
            costs = [self._tokens.layout.cost(StoredImage(*image).size) for images in listed for image in images]
            self.counts = count_images(self.counts, costs, is_trained=is_trained)

    def _add(self, image: LoadedImage) -> StoredImage:
        digest = shards.digest(image.content)
        place = self._listed.execute("SELECT pack, start FROM images WHERE hash = ?", (digest,)).fetchone()
        if place is None:
            if len(self._pack) + len(image.content) > PACK_BYTES:
                self._write_pack()
            place = len(self._packs), len(self._pack)
            self._listed.execute("INSERT INTO images VALUES (?, ?, ?)", (digest, *place))
            self._pack += image.content
            self._images, self._n_bytes = self._images + 1, self._n_bytes + len(image.content)
        return StoredImage(place[0], place[1], len(image.content), digest, *image.size)

    def finish(self) -> tuple[ImagePack, ...]:
        self._write_pack()
        self.counts = self.counts and self.counts.replace(stored=self._images, stored_bytes=self._n_bytes)
        return tuple(self._packs)

    def close(self) -> None:
        self._listed.close()

    def _write_pack(self) -> None:
        if self._pack:
            (self._folder / (name := shards.pack_name(len(self._packs)))).write_bytes(self._pack)
            self._packs.append(ImagePack(name=name, hash=shards.digest(self._pack)))
            self._pack = bytearray()
