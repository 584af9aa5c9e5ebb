"""Keep a copy in a folder store from being readable by more people than its source is."""

import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def closed_bits(source: Path, folder: Path, store_root: Path) -> int:
    """Returns the permission bits that a copy of `source`, which lies in `folder`, must not have.

    A store that its group may write is a team's, and launching there shares `folder` with that team, wherever it lies.
    Only what is private within `folder` is then kept from them.
    """
    source, folder, root = source.resolve(), folder.resolve(), store_root.resolve()
    # A folder that holds the store too guards the copy as it guards the source.
    guards = [source, *(parent for parent in source.parents if not root.is_relative_to(parent))]
    store = next(each for each in (root, *root.parents) if each.exists()).stat()
    closed = 0
    for path in guards:
        found = path.stat()
        for_group, for_others = (stat.S_IXGRP, stat.S_IXOTH) if path.is_dir() else (stat.S_IRGRP, stat.S_IROTH)
        if found.st_mode & for_others or (store.st_mode & stat.S_IWOTH and folder.is_relative_to(path)):
            continue
        closed |= _OTHERS
        if store.st_mode & stat.S_IWGRP:
            is_open_to_group = found.st_mode & for_group or folder.is_relative_to(path)
        else:
            is_open_to_group = found.st_mode & for_group and found.st_gid == store.st_gid
        closed |= 0 if is_open_to_group else _GROUP
    return closed


def own_closed_bits(location: str) -> int:
    """Returns the permission bits that some file at a location lacks, whatever folder it lies in."""
    modes = [file.stat().st_mode for file, _ in local_files(location)]
    others = _OTHERS * any(not mode & stat.S_IROTH for mode in modes)
    return others | _GROUP * any(not mode & (stat.S_IRGRP | stat.S_IROTH) for mode in modes)


def local_files(location: str | None) -> Iterator[tuple[Path, Path]]:
    """Yields each file that a path or a pattern names on this computer, with the folder that it was named by."""
    if location and os.path.isabs(location):
        for found in map(Path, [location] if os.path.exists(location) else glob.glob(location, recursive=True)):
            if found.is_dir():
                yield from ((file, found) for file in found.rglob("[!.]*") if file.is_file())
            elif found.exists():
                yield found, found.parent
