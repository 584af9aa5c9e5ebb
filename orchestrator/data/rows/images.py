"""Find the images of a row, and where they stand in its conversation. No image is read here."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.data.formats.row import Row
from orchestrator.data.rows.cells import as_structure, is_blank
from orchestrator.data.rows.turns import IMAGE_MARK, TYPED_MARK, Turn
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.messages.units import list_some
from orchestrator.recipe.schema import DataSource

MAX_IMAGES = 500  # A row may have this many.
IMAGE_PART_TYPES = ("image", "image_url", "input_image", "image_path", "image_file", "image_pil", "image_base64")
IMAGE_SUFFIX = r"\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|heif|ppm|pgm|svg)"
# An object holds its image under the first of these keys that is filled.
_VALUE_KEYS = ("bytes", "base64", "data", "image", "image_url", "url", "path", "src", "source", "value", "image_path")
_PLAINEST_NAME = re.compile(r"images?", re.IGNORECASE)
_IMAGE_NAME = re.compile(r"(image|img|picture|photo)s?([\s_-]*(path|url|file|filename|bytes)s?)?[\s_-]*\d*", re.I)
_IMAGE_VALUE = re.compile(rf"data:image/|[^\n]{{0,2000}}\S{IMAGE_SUFFIX}(\?\S*)?\s*\Z", re.IGNORECASE)
_DESCRIPTION = re.compile(r"[\w./-]{2,}:[\w.-]+|[^\W\d_]+( [^/\\]+)+")
_TAGGED_PATH = re.compile(rf"<img>[^<>\n]{{1,2000}}{IMAGE_SUFFIX}</img>", re.IGNORECASE)
_BASE64_IMAGE = re.compile(r"(iVBORw0KGg|/9j/|UklGR|R0lGOD|SUkqA|TU0AK|Qk[0-3])[A-Za-z0-9+/\r\n]{40,}={0,2}\s*")
_MEDIA_NAME = re.compile(r"(input_?)?(audio|video|sound|speech)s?(_?(path|url|file|filename|bytes)s?)?", re.IGNORECASE)
_MEDIA_VALUE = re.compile(r"data:(audio|video)/|\S{1,2000}\.(wav|mp3|flac|ogg|m4a|opus|mp4|mov|avi|mkv|webm)\Z", re.I)
NO_MEDIA = "Sound and video cannot be trained on."


class ImageSettings(NamedTuple):
    """What a source's settings say about its images."""

    columns: tuple[str, ...] | None = None  # These are the columns that the user named, which may be none.
    folder: str | None = None
    fetch_urls: bool = False
    root: str = ""  # This is the source's path.
    revision: str | None = None
    eval_path: str | None = None  # Held-out rows that come from here share `folder` with the training rows.
    options: str = "data.{}"  # This is `DataSource.options`.

    @classmethod
    def of(cls, source: DataSource) -> "ImageSettings":
        eval_path = source.eval_path if source.options == DataSource.options else None
        fetch_urls, folder = bool(source.fetch_urls), source.image_folder
        return cls(source.images, folder, fetch_urls, source.path, source.revision, eval_path, source.options)

    @property
    def how_to_fetch(self) -> str:
        return self._setting("fetch_urls", "true")

    @property
    def how_to_find(self) -> str:
        return f"Correct the row, or name the images' folder: {self._setting('image_folder', 'FOLDER')}"

    @property
    def how_to_ignore(self) -> str:
        return f"To use the text alone: {self._setting('images', 'none')}"

    @property
    def how_to_choose(self) -> str:
        return f"Name the right ones: {self._setting('images', 'COLUMN')}"

    def _setting(self, key: str, value: str) -> str:
        if self.options.startswith("--"):
            return f"--{key.replace('_', '-')} {value}".removesuffix(" true")
        return f"--set {self.options.format(key)}={value}"


class ImageRef(NamedTuple):
    """An image as a row gives it."""

    value: bytes | str  # This is the file's content, or a path, a URL or base64.
    file: str = ""  # The row is in this file.
    settings: ImageSettings = ImageSettings()

    @property
    def name(self) -> str:
        is_address = isinstance(self.value, str) and not _is_embedded(self.value)
        return f"the image {self.value!s:.200}" if is_address else "an image"


def is_base64_image(text: str) -> bool:
    return bool(_BASE64_IMAGE.fullmatch(text))


def is_media(name: str) -> bool:
    """Returns whether the name of a column, of a key or of a type of part stands for sound or video."""
    return bool(_MEDIA_NAME.fullmatch(name.strip()))


def image_in(value: Any) -> bytes | str | None:
    """Returns the content or the address in a value that stands for one image, or None if it has neither."""
    while isinstance(value, dict):
        value = next((value[key] for key in _VALUE_KEYS if not is_blank(value.get(key)) and value[key] != b""), None)
    if isinstance(value, str):
        return value.strip() or None
    return value if isinstance(value, bytes) else None


def images_in(cell: Any, where: str, column: str) -> list[bytes | str]:
    """Returns the images in a cell, which holds one or a list of them. A table holds a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(InputError):
            cell = as_structure(cell, where, column)
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), list):  # `datasets` may store a list under each key.
        cell = [dict(zip(cell, values, strict=False)) for values in zip(*cell.values(), strict=False)]
    images = [image_in(item) for item in (cell if isinstance(cell, list) else [] if is_blank(cell) else [cell])]
    if None in images:
        raise InputError(f"{where}: {column} must hold images, as paths, data URLs or bytes, and has {cell!r:.80}.")
    return [image for image in images if image is not None]


def set_aside(row: Row, inputs: Iterable[str], settings: ImageSettings) -> list[str]:
    """Returns the columns that are not to be read as text: the named ones, or those of `inputs` that hold an image."""
    if settings.columns is not None:
        return [name for name in settings.columns if name in row.fields]
    return [name for name in inputs if _is_embedded(first := _first_value(row.fields[name])) or _is_path(first, row)]


def image_columns(row: Row, unused: Sequence[str], settings: ImageSettings) -> tuple[str, ...]:
    """Returns the columns that hold the row's images, among those that play no other part. They may be empty."""
    if settings.columns is None:
        return _recognised_columns(row, unused, settings)
    if (present := tuple(name for name in settings.columns if name in row.fields)) or not settings.columns:
        return present
    # A row without images may lack the named columns, but not one that has them elsewhere.
    others = [name for name in _recognised_columns(row, unused, settings) if not is_blank(row.fields[name])]
    if others := others or [name for name in unused if did_you_mean(name, settings.columns)]:
        missing, found = list_some(settings.columns), list_some(others)
        raise InputError(f"{row.where}: this row has no column {missing}, but has {found}. {settings.how_to_choose}")
    return ()


def _recognised_columns(row: Row, unused: Sequence[str], settings: ImageSettings) -> tuple[str, ...]:
    firsts = {name: _first_value(row.fields[name]) for name in unused}
    if media := next((name for name, first in firsts.items() if _holds_media(name, row.fields[name], first)), None):
        raise InputError(f"{row.where}: {media:.40} holds sound or video. {NO_MEDIA} {settings.how_to_ignore}")
    named = [name for name in unused if _IMAGE_NAME.fullmatch(name.strip()) and not _is_description(firsts[name])]
    filled = [name for name in named if not is_blank(row.fields[name])]
    embedded = [name for name, first in firsts.items() if _is_embedded(first)]
    paths = [
        name
        for name, first in firsts.items()
        if _is_path(first, row, is_likely=name == "file_name" or bool(settings.folder or settings.fetch_urls))
    ]
    # Data sets often keep an image's name or origin in a column beside the image.
    found = [name for name in embedded if name in named] or embedded or filled or ([] if named else paths)
    if len(found) > 1 and len({re.sub(r"\d+", "", name) for name in found}) == 1:
        return tuple(sorted(found, key=lambda name: list(map(int, re.findall(r"\d+", name)))))
    if len(found) > 1 and not (set(found) <= set(embedded)):
        found = [name for name in found if _PLAINEST_NAME.fullmatch(name.strip())] or found
    if len(found) > 1:
        raise InputError(f"{row.where}: several columns hold images: {list_some(found)}. {settings.how_to_choose}")
    return tuple(found or named)


def _is_path(value: bytes | str | None, row: Row, *, is_likely: bool = False) -> bool:
    """Returns whether a value names an image, although its column's name does not say so.

    Text often keeps the name or URL of the scan that it came from, so there must be images where the path leads.
    """
    if not (isinstance(value, str) and _IMAGE_VALUE.match(value)):
        return False
    place = os.path.join(os.path.dirname(row.file), value.replace("\\", "/"))
    return is_likely or (os.path.isabs(place) and "\0" not in place and _has_images(os.path.dirname(place)))


@lru_cache(maxsize=1024)
def _has_images(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(_IMAGE_VALUE.match(entry.name) for entry in entries)
    return False


def _is_description(value: bytes | str | None) -> bool:
    """Returns whether a value in a column like `image` is a phrase, or a container's image like `python:3.11`."""
    return isinstance(value, str) and bool(_DESCRIPTION.fullmatch(value)) and not _IMAGE_VALUE.match(value)


def _holds_media(name: str, cell: Any, first: bytes | str | None) -> bool:
    is_file = isinstance(first, str) and bool(_MEDIA_VALUE.match(first))
    if not is_media(name):  # A plain string may only say where a transcript came from.
        return is_file and (not isinstance(cell, str) or cell.startswith("data:"))
    if not isinstance(cell, str) or is_file:
        return not is_blank(cell)
    return name.strip().lower() not in ("speech", "sound") and len(cell.split()) == 1


def _first_value(cell: Any) -> bytes | str | None:
    """Returns what a cell would give as its first image. Only an object with the keys of `datasets` counts."""
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(cell, dict):
        return image_in(cell) if cell.keys() <= {"bytes", "path", "src", "url", "height", "width"} else None
    return cell if isinstance(cell, bytes | str) else None


def _is_embedded(value: bytes | str | None) -> bool:
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"BM", b"II*\0", b"MM\0*")) or value[8:12] in (
            b"WEBP",
            b"avif",
        )
    return bool(value and (value[:11].lower() == "data:image/" or is_base64_image(value)))


def with_images(
    turns: list[Turn], row: Row, cells: Mapping[str, Any], settings: ImageSettings, remark: Remark
) -> list[Turn]:
    """Returns the turns with a mark and a reference for each image. `cells` are the row's columns of images.

    The columns' images fill the parts that have none of their own, or else the typed marks. Without either, they go
    before the first question.
    """
    if settings.columns == ():
        return [
            turn._replace(text=turn.text.replace(IMAGE_MARK, ""), images=()) if turn.images else turn for turn in turns
        ]
    in_parts = [image for turn in turns for image in turn.images]
    if in_parts and all(isinstance(image, bytes | str) for image in in_parts) and settings.columns is None:
        cells = {name: cell for name, cell in cells.items() if _IMAGE_NAME.fullmatch(name.strip())}
    listed = [image for name, cell in cells.items() for image in images_in(cell, row.where, name)]
    if not (listed or in_parts):
        _check_unmarked(turns, row.where, settings, remark, has_column=bool(cells))
        return turns
    if len(listed) > MAX_IMAGES or len(in_parts) > MAX_IMAGES:
        raise InputError(f"{row.where}: this row has over {MAX_IMAGES} images, which is the limit.")
    if any(turn.images and turn.role == "assistant" for turn in turns):
        raise InputError(f"{row.where}: an answer has an image, and a model can only be trained to write text.")
    if any(turn.text.count(IMAGE_MARK) != len(turn.images) for turn in turns):
        raise InputError(f"{row.where}: the text has the character U+{ord(IMAGE_MARK):X}, which is no text. Remove it.")
    if not in_parts:
        turns = _marked(turns, len(listed), row.where)
    elif any(TYPED_MARK in turn.text for turn in turns if turn.role != "assistant"):
        raise InputError(f"{row.where}: this row has both image parts and {TYPED_MARK} marks. Keep one kind.")
    slots = [image for turn in turns for image in turn.images]
    if set(slots) == set(range(len(listed))):  # Each part has the index of its image.
        listed = [listed[index] for index in slots]
    slots = [None if isinstance(slot, int) else slot for slot in slots]
    if listed and len(listed) == len(slots):
        values = iter([_one_of(slot, image, remark) for slot, image in zip(slots, listed, strict=True)])
    elif len(listed) == slots.count(None):
        rest = iter(listed)
        values = iter([next(rest) if slot is None else slot for slot in slots])
    else:
        raise InputError(_mismatch(row.where, slots.count(None), "empty image part", len(listed)))
    return [
        turn._replace(images=tuple(ImageRef(next(values), row.file, settings) for _ in turn.images)) for turn in turns
    ]


def _one_of(in_part: bytes | str | None, in_column: bytes | str, remark: Remark) -> bytes | str:
    """Returns the image of a part that a column has a value for too. Often one of the two is only the other's name."""
    if in_part is None or in_part == in_column or (_is_embedded(in_column) and not _is_embedded(in_part)):
        return in_column
    if _is_embedded(in_part) or not (isinstance(in_part, str) and isinstance(in_column, str)):
        return in_part
    if len({re.split(r"[/\\]", path)[-1] for path in (in_part, in_column)}) == 1:
        return in_part if os.path.isabs(in_part) else max(in_part, in_column, key=len)
    remark("a message and a column name different images, and the message's is used")
    return in_part


def with_own_images(turn: Turn, images: Sequence[bytes | str], where: str) -> Turn:
    """Returns the turn of a message that lists its images under a key, as Ollama's do."""
    (marked,) = _marked([turn._replace(role="user")], len(images), where)
    return marked._replace(role=turn.role, images=tuple(images))


def _marked(turns: list[Turn], count: int, where: str) -> list[Turn]:
    marks = [turn.text.count(TYPED_MARK) * (turn.role != "assistant") for turn in turns]
    if not any(marks):
        first = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        if first == len(turns) or turns[first].role != "user":
            turns = [*turns[:first], Turn("user"), *turns[first:]]
        question = turns[first]._replace(text=IMAGE_MARK * count + turns[first].text, images=(None,) * count)
        return [*turns[:first], question, *turns[first + 1 :]]
    if sum(marks) != count:
        raise InputError(_mismatch(where, sum(marks), f"{TYPED_MARK} mark", count))
    return [
        turn._replace(text=turn.text.replace(TYPED_MARK, IMAGE_MARK), images=(None,) * own) if own else turn
        for turn, own in zip(turns, marks, strict=True)
    ]


def _check_unmarked(
    turns: Iterable[Turn], where: str, settings: ImageSettings, remark: Remark, *, has_column: bool
) -> None:
    """Raises InputError if a row without images asks about one. A mark among words may be a tag or a placeholder."""
    asked = [turn.text.strip() for turn in turns if "<im" in turn.text and turn.role != "assistant"]
    if any(map(_TAGGED_PATH.search, asked)):
        fix = f"Put the path in a column `image`, and {TYPED_MARK} in its place. {settings.how_to_ignore}"
        raise InputError(f"{where}: this row names an image between <img> tags. {fix}")
    texts = [text for text in asked if TYPED_MARK in text]
    if any(has_column or re.search(rf"\A{TYPED_MARK}|[^ ]{TYPED_MARK}\Z", text) for text in texts):
        marks = sum(text.count(TYPED_MARK) for text in texts)
        raise InputError(f"{_mismatch(where, marks, f'{TYPED_MARK} mark', 0)} {settings.how_to_ignore}")
    if texts:
        remark(STRAY_MARK)


STRAY_MARK = f"{TYPED_MARK} is trained as text, since there is no image for it"


def _mismatch(where: str, places: int, kind: str, images: int) -> str:
    return f"{where}: this row has {places} {kind}{'s' * (places != 1)}, and {images} image{'s' * (images != 1)}."
