"""Keeps a file's copy in a folder store from being readable by more people than the file itself is."""

import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def closed_bits(source: Path, folder: Path, store_root: Path) -> int:
    """Returns the permission bits that a copy of `source`, which lies in `folder`, must not have.

    A store that its group may write belongs to a team. Launching a run there shares `folder` with the team, even if the
    folders above it are private. Only what is private within `folder` is then kept from the team.
    """
    source, folder, root = source.resolve(), folder.resolve(), store_root.resolve()
    # A parent folder that also contains the store protects the copy as it does the source, so it is not checked.
    paths_to_check = [source, *(parent for parent in source.parents if not root.is_relative_to(parent))]
    store_stat = next(ancestor for ancestor in (root, *root.parents) if ancestor.exists()).stat()
    closed = 0
    for path in paths_to_check:
        path_stat = path.stat()
        group_bit, others_bit = (stat.S_IXGRP, stat.S_IXOTH) if path.is_dir() else (stat.S_IRGRP, stat.S_IROTH)
        if path_stat.st_mode & others_bit or (store_stat.st_mode & stat.S_IWOTH and folder.is_relative_to(path)):
            continue
        closed |= _OTHERS
        if store_stat.st_mode & stat.S_IWGRP:
            is_open_to_group = path_stat.st_mode & group_bit or folder.is_relative_to(path)
        else:
            is_open_to_group = path_stat.st_mode & group_bit and path_stat.st_gid == store_stat.st_gid
        closed |= 0 if is_open_to_group else _GROUP
    return closed


def closed_bits_of_files(location: str) -> int:
    """Returns the permission bits of the group, or of others, if some file at `location` is unreadable to them.

    Only the files' own modes count, and not those of the folders that they lie in.
    """
    modes = [file.stat().st_mode for file, _ in local_files(location)]
    others = _OTHERS * any(not mode & stat.S_IROTH for mode in modes)
    return others | _GROUP * any(not mode & (stat.S_IRGRP | stat.S_IROTH) for mode in modes)


def local_files(location: str | None) -> Iterator[tuple[Path, Path]]:
    """Yields each local file that an absolute path or glob pattern names, paired with a folder.

    That is the folder that matched, or the file's parent if the file itself matched.
    """
    if location and os.path.isabs(location):
        for match in map(Path, [location] if os.path.exists(location) else glob.glob(location, recursive=True)):
            if match.is_dir():
                yield from ((file, match) for file in match.rglob("[!.]*") if file.is_file())
            elif match.exists():
                yield match, match.parent
