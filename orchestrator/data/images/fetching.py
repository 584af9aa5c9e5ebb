"""Get the bytes of an image that a row holds or names."""

import base64
import binascii
import http.client
import os
import posixpath
import unicodedata
import urllib.error
import urllib.request
from functools import lru_cache
from urllib.parse import quote, unquote, urlsplit

import xxhash
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator.data.rows.images import ImageRef, is_base64_image
from orchestrator.files.base import InputFile, Location
from orchestrator.files.bucket import in_bucket
from orchestrator.files.locations import open_location
from orchestrator.messages.errors import InputError
from orchestrator.models.images import UnfitImage
from orchestrator.system.cache import cache_dir, replacing

MAX_FILE_BYTES = 200_000_000
_TIMEOUT_S, _TRIES = 30, 3
_TOO_LARGE = f"has over {MAX_FILE_BYTES:,} bytes, which is the limit"


def fetch(image: ImageRef) -> tuple[bytes, str]:
    """Returns the image's file, and its folder if the file may change there. Raises UnfitImage if there is none."""
    content, place = find(image)
    return content, posixpath.dirname(place) if in_bucket(place) or os.path.isabs(place) else ""


def find(image: ImageRef) -> tuple[bytes, str]:
    """Returns the image's file, and where its path led, if it was given as a path."""
    if isinstance(address := image.value, bytes):
        return address, ""
    if address[:5].lower() == "data:" or is_base64_image(address):
        try:
            return base64.b64decode(unquote(address.rpartition(",")[2]) + "==", altchars=b"-_"), ""
        except (binascii.Error, ValueError) as error:
            raise UnfitImage(f"is not valid base64: {error}") from None
    if address[:7].lower() == "file://":
        address = unquote(address[7:]).removeprefix("localhost")
    elif "://" in address and not image.settings.fetch_urls:
        raise UnfitImage(f"is a URL, and none is fetched unless you ask. To fetch them: {image.settings.how_to_fetch}")
    elif "://" in address and not in_bucket(address):
        return _download(address), ""
    path = address.replace("\\", "/")
    tried = _places(path, image)
    # macOS may store an accent as two characters, in a file's name or in a list of names.
    spellings = dict.fromkeys((path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)))
    for place in (place for spelling in spellings for place in _places(spelling, image)):
        if content := _read(place, image):
            others = [one for one in tried if one != place] if _is_held_out(image) else []
            if other := next((one for one in others if _read(one, image) not in (None, content)), None):
                raise UnfitImage(f"may be {place} or {other}. Give the held-out rows absolute paths")
            return content, place
    raise UnfitImage(
        f"is missing or empty: there is nothing at {' or '.join(tried):.600}. {image.settings.how_to_find}"
    )


def _is_held_out(image: ImageRef) -> bool:
    """Returns whether the row is from `eval_path`, for which the training rows' `image_folder` may not be meant."""
    settings = image.settings
    return bool(settings.folder and settings.eval_path and image.file.startswith(settings.eval_path))


def _places(path: str, image: ImageRef) -> list[str]:
    """Returns where the file may be, in order. Rows from the hub or a bucket can name no file on this computer."""
    settings, is_local = image.settings, os.path.isabs(image.file)
    if in_bucket(path):
        return [path]
    if is_local and os.path.isabs(path := os.path.expanduser(path)):
        return [path]
    folders = [posixpath.dirname(image.file.replace("\\", "/"))]
    folders += [settings.root.rstrip("/")] if image.file.startswith(settings.root.rstrip("/") + "/") else []
    places = []
    folders = [settings.folder, *folders[: is_local and _is_held_out(image)]] if settings.folder else folders
    for folder in dict.fromkeys(folders):
        scheme, separator, rest = folder.rpartition("://")
        place = posixpath.normpath(f"{rest}/{path}")
        # The first part of the address is the bucket, and the first two are the repository.
        top = rest.split("/")[: 1 if scheme else 2] if not settings.folder else [rest.rstrip("/")]
        if is_local or place.startswith("/".join(top) + "/"):
            places.append(scheme + separator + place)
    if not places:
        raise UnfitImage("lies outside the data set")
    return places


def _read(place: str, image: ImageRef) -> bytes | None:
    """Returns the file's content, or None if there is no such file."""
    try:
        if os.path.isabs(place):
            file = open_location(place, None, "dataset").single_file() if os.path.isfile(place) else None
        else:
            file = _remote_file(place, image)
        if file is None:
            return None
        if file.size() > MAX_FILE_BYTES:
            raise UnfitImage(_TOO_LARGE)
        return file.read_range(0, file.size()) if in_bucket(place) else file.fetch().read_bytes()
    except OSError as error:
        raise UnfitImage(f"cannot be read: {error.strerror}") from error


def _remote_file(place: str, image: ImageRef) -> InputFile | None:
    if in_bucket(place):
        location, names = _listed(posixpath.dirname(place), None)
        return location.file(name) if (name := posixpath.basename(place)) in names else None
    settings, repository = image.settings, "/".join(place.split("/")[:2])
    location, names = _listed(repository, settings.revision if repository == settings.root else None)
    return location.file(name) if (name := place.removeprefix(f"{repository}/")) in names else None


@lru_cache(maxsize=16)
def _listed(address: str, revision: str | None) -> tuple[Location, frozenset[str]]:
    location = open_location(address, revision, "dataset")
    try:
        return location, frozenset(location.file_names())
    except InputError:  # A bucket has no empty folders.
        return location, frozenset()


def _download(url: str) -> bytes:
    """Returns what is at the URL. It is kept in the cache, so that every later preparation gets the same image."""
    if urlsplit(url).scheme not in ("http", "https"):
        raise UnfitImage("is a URL that is neither http, https nor s3")
    if (path := cache_dir("images") / xxhash.xxh3_128_hexdigest(url.encode(errors="replace"))).exists():
        return path.read_bytes()
    content = download(url)
    with replacing(path) as partial:
        partial.touch(0o600)
        partial.write_bytes(content)
    return content


def download(url: str) -> bytes:
    def get() -> bytes:
        request = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "orch"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as answer:
            content: bytes = answer.read(MAX_FILE_BYTES + 1)
            if len(content) <= MAX_FILE_BYTES and (answer.length or 0) > 0:
                raise http.client.IncompleteRead(b"")
            if answer.headers.get_content_maintype() == "text" and content.lstrip()[:1] == b"<":
                raise ValueError("it is a page")
            return content

    def may_pass(error: BaseException) -> bool:
        if isinstance(error, urllib.error.HTTPError):
            return error.code >= 500 or error.code == 429
        return isinstance(error, OSError | http.client.HTTPException)

    retrying = Retrying(
        stop=stop_after_attempt(_TRIES), wait=wait_exponential(0.5), retry=retry_if_exception(may_pass), reraise=True
    )
    try:
        content = retrying(get)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UnfitImage(f"cannot be fetched: {error!s:.200}") from error
    if len(content) > MAX_FILE_BYTES:
        raise UnfitImage(_TOO_LARGE)
    return content
