"""Tell whether the folders that images were read from have changed, and how private their images are."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

import xxhash

from orchestrator.data.formats import format_by_name
from orchestrator.files.bucket import in_bucket
from orchestrator.files.locations import open_location
from orchestrator.messages.errors import OrchError
from orchestrator.storage.permissions import closed_bits_of_files

# These files often lie beside the images, and change while the images do not.
_OTHER_FILE = re.compile(r"\..*|.*\.(ya?ml|py|ipynb|sh|log|html|toml)", re.IGNORECASE)


def folder_version(folder: str) -> str:
    """Returns a value that changes whenever an image in the folder does, without reading the images."""
    try:
        if in_bucket(folder):
            return str(open_location(folder, None, "dataset").pin(lambda names: list(filter(_may_be_image, names))))
        total = 0
        for entry in _local_images(folder):
            facts = entry.name, (status := entry.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns
            total ^= xxhash.xxh3_128_intdigest(ascii(facts).encode())
        return f"{total:x}"
    except (OSError, OrchError):
        return "unreadable"


def privacy_samples(folder: str) -> list[str]:
    """Returns one of a local folder's images for each set of permissions that they have. A copy must keep to all."""
    with suppress(OSError):
        return list({(one.stat().st_mode, one.stat().st_gid): one.path for one in _local_images(folder)}.values())
    return []


def closed_bits_of_images(folders: Iterable[str]) -> int:
    """Returns the permission bits that a copy of these folders' images must not have."""
    bits = 0
    for folder in filter(os.path.isabs, folders):
        bits |= stat.S_IRWXO * (not os.stat(folder).st_mode & stat.S_IXOTH)
        for file in privacy_samples(folder):
            bits |= closed_bits_of_files(file)
    return bits


def _local_images(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if _may_be_image(entry.name) and entry.is_file())


def _may_be_image(name: str) -> bool:
    return not ("/" in name or format_by_name(name) or _OTHER_FILE.fullmatch(name))
