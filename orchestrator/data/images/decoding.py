"""Decode an image's file as a viewer would show it, and remove from a file all that is not the image."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orchestrator.models.images import Size, UnfitImage

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATION, _SIDEWAYS = ExifTags.Base.Orientation, (5, 6, 7, 8)
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")  # Any other chunk may say who made the image, or where.
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, b"\xff\xd9"
# These segments of a JPEG file hold EXIF, XMP, comments and the like. APP0 and APP14 say how its colours are coded.
_METADATA_SEGMENTS = (*range(0xE1, 0xEE), 0xEF, 0xFE)


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Opens an image without decoding it. Raises UnfitImage, also if the block finds that it is damaged."""
    too_large = UnfitImage(f"has over {MAX_PIXELS:,} pixels, which is the limit. Scale it down")
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            # A camera's JPEG may have further frames, which hold only a preview or a map of depths.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise UnfitImage("has several frames or pages. Save each that is wanted as an image of its own")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise UnfitImage("is damaged, or is not JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF") from None
    except UnfitImage:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise UnfitImage(f"is damaged: {str(error).rstrip('.'):.200}") from error


def upright_size(content: bytes) -> Size:
    """Returns the size that `decode` would give, mostly from the header alone."""
    with _opened(content) as image:
        # Pillow has turned a TIFF's size already. A PNG's `getexif` decodes it, to look for EXIF after the pixels.
        may_turn = image.format != "TIFF" and (image.format != "PNG" or b"eXIf" in content or b"exif" in content)
        is_sideways = may_turn and image.getexif().get(_ORIENTATION) in _SIDEWAYS
        return Size(*image.size[:: -1 if is_sideways else 1])


def decode(content: bytes) -> Image.Image:
    """Returns the image upright and in RGB, with white behind whatever is transparent."""
    with _opened(content) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # `convert` would turn all but the darkest values white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise UnfitImage("has 32 bits to a value, and no known range. Save it with 8 or 16")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        image.info = {}
        return image


def as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def without_metadata(content: bytes) -> bytes | None:
    """Returns the same compressed pixels without the rest, or None if the image must be compressed again for that."""
    with _opened(content) as image:
        if image.format in ("JPEG", "MPO"):
            return _bare_jpeg(content, image.getexif().get(_ORIENTATION))
        if image.format == "WEBP" and content[12:16] in (b"VP8 ", b"VP8L"):  # This is the form with a single chunk.
            size = int.from_bytes(content[16:20], "little")
            return content[: 20 + size + size % 2]
        return _bare_png(content) if image.format == "PNG" else None


def _bare_png(content: bytes) -> bytes:
    kept, at, kind = [content[:8]], 8, b""
    while at < len(content) and kind != b"IEND":
        length, kind = 12 + int.from_bytes(content[at : at + 4]), content[at + 4 : at + 8]
        kept += [content[at : at + length]] if kind in _PNG_CHUNKS else []
        at += length
    return b"".join(kept)


def _bare_jpeg(content: bytes, orientation: object) -> bytes | None:
    kept, at = [content[:2]], 2
    if orientation in range(2, 9):
        exif = Image.Exif()
        exif[_ORIENTATION] = orientation
        kept += [b"\xff\xe1", (len(exif.tobytes()) + 2).to_bytes(2), exif.tobytes()]
    while content[at : at + 1] == b"\xff" and at + 4 <= len(content):
        if (marker := content[at + 1]) == _START_OF_SCAN:  # A phone may put a whole video after the image's end.
            scans, end, _ = content[at:].partition(_END_OF_IMAGE)
            return b"".join([*kept, scans, end])
        length = 2 + int.from_bytes(content[at + 2 : at + 4])
        kept += [] if marker in _METADATA_SEGMENTS else [content[at : at + length]]
        at += length
    return None
