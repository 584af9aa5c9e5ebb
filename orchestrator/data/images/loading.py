"""Load an image that a row refers to, check it, and give it the form in which it is stored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import xxhash

from orchestrator.data.images.fetching import fetch
from orchestrator.data.prepared.shards import digest
from orchestrator.data.rows.images import ImageRef
from orchestrator.messages.errors import InputError
from orchestrator.models.images import ImageLayout, Size, UnfitImage

_PNG_BYTES_PER_PIXEL = 1.0  # A photograph takes at least this much as PNG, so a smaller file is not compressed again.


class LoadedImage(NamedTuple):
    key: int  # This is a hash of the file that was given, which its copies share.
    size: Size  # This is the upright size of `content`.
    content: bytes
    folder: str = ""  # The file was read from this folder, where it may change.

    @property
    def file_name(self) -> str:
        """The name under which the image lies beside the prompts that show it."""
        return image_file_name(digest(self.content))


def image_file_name(content_hash: str) -> str:
    return f"image-{content_hash}"


def image_key(image: ImageRef, where: str) -> int:
    with naming(image, where):
        return xxhash.xxh3_64_intdigest(fetch(image)[0])


def load_image(image: ImageRef, where: str, layout: ImageLayout, *, header_only: bool = False) -> LoadedImage:
    """Returns the image, or raises InputError. With `header_only`, it is neither decoded nor made ready for storing."""
    from orchestrator.data.images import decoding  # Pillow is slow to import, and most data has no images.

    with naming(image, where):
        content, folder = fetch(image)
        key = xxhash.xxh3_64_intdigest(content)
        size, content = (decoding.upright_size(content), content) if header_only else _for_storing(content, layout)
        layout.cost(size)
        return LoadedImage(key, size, content, folder)


@contextmanager
def naming(image: ImageRef, where: str) -> Iterator[None]:
    """Turns what is wrong with an image into an error that names it and its row."""
    try:
        yield
    except UnfitImage as error:
        raise InputError(f"{where}: {image.name} {str(error).rstrip('.')}.") from error


def _for_storing(content: bytes, layout: ImageLayout) -> tuple[Size, bytes]:
    """Returns the smaller of the file without its metadata, and a PNG at the size that the processor scales it to.

    The processor makes the same pixels of either as of the original.
    """
    from orchestrator.data.images import decoding

    pixels, bare = decoding.decode(content), decoding.without_metadata(content)
    if bare and bare != content:
        unchanged = False
        with suppress(UnfitImage):
            unchanged = decoding.decode(bare) == pixels
        bare = bare if unchanged else None
    size, least = Size(*pixels.size), layout.stored_size(Size(*pixels.size))
    if bare and (least == size or len(bare) <= _PNG_BYTES_PER_PIXEL * math.prod(least)):
        return size, bare
    png = decoding.as_png(pixels.resize(least, layout.filter))
    return (size, bare) if bare and len(bare) <= len(png) else (least, png)
